"""The served model that answers for a run."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.serving.remote_model import RemoteModel, answers_remotely, step_there
from nbtrain.kernels_support.store import identity, signatures
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder, located_options
from nbtrain.kernels_support.store.models import find_model, hold_model, stage_of
from nbtrain.kernels_support.store.stored_options import restore_option
from nbtrain.models import revisions
from nbtrain.models.bases import adapter_in
from nbtrain.training.context import SNAPSHOT_REQUEST

BASE = "base"


def served_model(
    folder: RunFolder, variant: str | None = None, *, live: bool = False, cancelled: Callable[[], bool] = lambda: False
) -> ServedModel:
    """With `live`, a run that is training is first asked for a snapshot of its weights."""
    record = folder.record()
    if not answers_remotely(folder):
        return _local_model(folder, variant, live, cancelled)
    if live and folder.state()["status"] in ACTIVE:
        step = step_there(folder, variant, cancelled)
        return RemoteModel("", record["engine"], "", located_options(folder), step, folder.path, variant=variant)
    return RemoteModel(**vars(_local_model(folder, variant, live, cancelled)), variant=variant)


def _local_model(folder: RunFolder, variant: str | None, live: bool, cancelled: Callable[[], bool]) -> ServedModel:
    record = folder.record()
    if variant == BASE and has_base(folder):
        return _base(folder, _local_model(folder, None, live and not find_model(folder), cancelled))
    if live and not record["options"].get("on"):
        _await_snapshot(folder, variant, cancelled)
    found, hold = hold_model(folder, variant, latest=live)
    if found is None:
        state = folder.state()
        if state["status"] == "failed":
            raise RunFailed(f"{record['name']} failed. {state['cause']}")
        if state["status"] in ACTIVE and record["options"].get("on"):
            raise InputError(f"{record['name']} has no model that can answer yet. Wait for it, or stop it.")
        missing = f"has not made {variant}" if variant and find_model(folder) else "has saved no model"
        raise InputError(f"{record['name']} {missing} yet. run.resume() goes on training it.")
    signatures.require_for_model(folder, found.path)
    host = f"{folder.path}/{found.path.name}"
    return ServedModel(host, record["engine"], str(found.path), located_options(folder), found.step, folder.path, hold)


def answering_variants(folder: RunFolder, also: str | None = None) -> tuple[str, list[str]]:
    """Return the run's status, and the variants that can answer now, the last stage's first.

    Those that only judge others are left out, unless they are `also` wanted.
    """
    if not folder.exists():
        return "deleted", []
    record, state = folder.record(), folder.state()
    judging = set(get_engine(record["engine"]).scoring_variants) - {also}
    training = state.get("stage") if state["status"] in ACTIVE else None
    ready = [
        name
        for stage in reversed(record["stages"])
        for name in stage["variants"]
        if name not in judging and ((stage["name"] == training and stage["answers"]) or find_model(folder, name))
    ]
    return state["status"], ready + [BASE] * (has_base(folder) and bool(ready or also))


def has_base(folder: RunFolder) -> bool:
    """Say whether variant="base" is the model that the run started from."""
    record = folder.record()
    return get_engine(record["engine"]).has_base(record["options"])


def check_variant(folder: RunFolder, variant: str | None) -> None:
    if not (variant == BASE and has_base(folder)):
        stage_of(folder, variant)


def _base(folder: RunFolder, trained: ServedModel) -> ServedModel:
    identity.check_weights_unchanged(folder, "model")
    start, settings = restore_option(folder, "model"), {**trained.settings, "prompted_as": trained.model}
    # An adapter rests on the base's own weights, so one server holds them for both.
    host = trained.host if adapter_in(trained.model) else f"{folder.path}/{BASE}"
    return replace(trained, host=host, model=start, settings=settings, step=None)


@dataclass(frozen=True)
class StoredRun:
    """A predictor's `OwnRun`."""

    folder: RunFolder

    @property
    def cache(self) -> Path:
        return self.folder.cache

    def option(self, name: str) -> Any:
        return restore_option(self.folder, name)

    def model(self, variant: str) -> str | None:
        found = find_model(self.folder, variant)
        return str(found.path) if found else None

    def pin_revisions(self) -> None:
        """A hub model may have moved on since the run started from it."""
        revisions.pin(self.folder.record()["revisions"], lambda _, commit: commit)


def _await_snapshot(folder: RunFolder, variant: str | None, cancelled: Callable[[], bool]) -> None:
    request = None
    while (state := folder.state())["status"] in ACTIVE and not cancelled():
        stage = stage_of(folder, variant)[0]
        answering = [
            planned["name"] for planned in folder.record()["stages"] if planned["variants"] and planned["answers"]
        ]
        if variant is None and state.get("stage") in answering:
            stage = state["stage"]
        if folder.result(stage):
            return
        wanted = folder.stage(stage) / SNAPSHOT_REQUEST
        if request != wanted:
            request = wanted
            request.parent.mkdir(parents=True, exist_ok=True)
            request.touch()
        elif not wanted.exists():  # The trainer removes it once it has answered.
            return
        time.sleep(0.05)

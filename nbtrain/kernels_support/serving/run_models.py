"""The served model that answers for a run."""

import time
from collections.abc import Callable

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.kernels_support.serving.model_client import ServedModel
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.kernels_support.store.models import find_model, stage_of
from nbtrain.kernels_support.store.relocation import located_options
from nbtrain.training.context import SNAPSHOT_REQUEST


def served_model(
    folder: RunFolder, variant: str | None = None, *, live: bool = False, cancelled: Callable[[], bool] = lambda: False
) -> ServedModel:
    """With `live`, a run that is training is first asked for a snapshot of its weights."""
    record = folder.record()
    if live:
        _await_snapshot(folder, variant, cancelled)
    found = find_model(folder, variant, latest=live)
    if found is None:
        state = folder.state()
        if state["status"] == "failed":
            raise RunFailed(f"{record['name']} failed. {state['cause']}")
        raise InputError(f"{record['name']} has saved no model yet. run.resume() goes on training it.")
    return ServedModel(
        f"{folder.path}/{found.path.name}", record["engine"], str(found.path), located_options(folder), found.step
    )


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

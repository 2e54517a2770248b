"""Find the model that a run stands for: its result, its best checkpoint, or its latest weights."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.training.checkpoints import Checkpoint, Checkpoints, Hold, variant_folder


@dataclass(frozen=True)
class FoundModel:
    path: Path
    stage: str
    step: int | None
    """None for a finished stage's result."""


def stage_of(folder: RunFolder, variant: str | None) -> tuple[str, str]:
    """Return the stage that makes a variant, and the variant's name.

    By default, the main model of the furthest stage reached.
    """
    stages = [stage for stage in folder.record()["stages"] if stage["variants"]]
    if variant is None:
        stages = [stage for stage in stages if stage["answers"]]
        reached = [stage for stage in stages if folder.result(stage["name"]) or _latest(folder, stage["name"])]
        stage = (reached or stages[:1])[-1]
        return stage["name"], stage["variants"][0]
    by_variant = {name: stage["name"] for stage in stages for name in stage["variants"]}
    if variant not in by_variant:
        raise InputError(
            f"This run has no variant {variant}.{did_you_mean(variant, by_variant)} It has: {listing(by_variant)}."
        )
    return by_variant[variant], variant


def final_stage(folder: RunFolder, variant: str | None) -> str:
    """Return what `stage_of` will give once the run is done."""
    answering = [stage["name"] for stage in folder.record()["stages"] if stage["variants"] and stage["answers"]]
    return str(answering[-1]) if variant is None else stage_of(folder, variant)[0]


def find_model(folder: RunFolder, variant: str | None = None, *, latest: bool = False) -> FoundModel | None:
    stage, variant = stage_of(folder, variant)
    variant = variant_folder(variant)
    if folder.result(stage):
        return FoundModel(folder.stage(stage) / "models" / variant, stage, None)
    checkpoint = _latest(folder, stage) if latest else Checkpoints(folder.stage(stage) / "checkpoints").best()
    return FoundModel(checkpoint.path / "models" / variant, stage, checkpoint.step) if checkpoint else None


def hold_model(folder: RunFolder, variant: str | None, *, latest: bool) -> tuple[FoundModel | None, Hold | None]:
    """Training may write several checkpoints in the time that it takes to load one."""
    while (found := find_model(folder, variant, latest=latest)) and found.step is not None:
        with suppress(FileNotFoundError):
            return found, Hold(found.path.parents[1])
    return found, None


def _latest(folder: RunFolder, stage: str) -> Checkpoint | None:
    saved = [Checkpoints(folder.stage(stage) / kind).last() for kind in ("snapshots", "checkpoints")]
    return max(filter(None, saved), key=lambda checkpoint: checkpoint.step, default=None)


def describe(earlier: RunFolder, variant: str) -> dict[str, Any]:
    """A run that is going stands for its result, and one that has stopped for the best that it had."""
    record, status = earlier.record(), earlier.state()["status"]
    stage, step = final_stage(earlier, variant or None), None
    if status not in (*ACTIVE, "done"):
        if (found := find_model(earlier, variant or None)) is None:
            raise InputError(f"The run {record['name']} {status} before it saved a model. Resume it first.")
        stage, step = found.stage, found.step
    key = [record["created"], record["stages"][-1]["key"], variant, step]
    return {"run": str(earlier.path), "variant": variant or None, "key": key, "version": stage}


def unfinished_note(described: Mapping[str, Any]) -> str | None:
    earlier, step = RunFolder(Path(described["run"])), described["key"][-1]
    if step is None and described["version"] == final_stage(earlier, described["variant"]):
        return None
    model = "model" if step is None else f"checkpoint from step {step:,}"
    return f"{earlier.record()['name']} did not finish, so this uses its {described['version']} stage's {model}."


def folder_of(described: Mapping[str, Any], root: Path) -> RunFolder:
    """Both runs may have moved together."""
    beside = RunFolder(root / Path(described["run"]).name)
    return beside if beside.exists() else RunFolder(Path(described["run"]))


def promised_model(earlier: RunFolder, described: Mapping[str, Any]) -> FoundModel:
    """Return the model that `describe` meant, and never another in its place."""
    name, step = earlier.record()["name"], described["key"][-1]
    found = find_model(earlier, described["variant"])
    stage = described.get("version") or (found.stage if found and step else final_stage(earlier, described["variant"]))
    if found and (found.stage, found.step) == (stage, step):
        return found
    if step is None and not earlier.result(stage):
        raise InputError(
            f"This run starts from {name}, which {earlier.state()['status']} before it finished. Resume that run, then "
            "this one. To start from its checkpoint instead, run this one's line again."
        )
    raise InputError(f"{name} has trained on since this run was launched from it. Run this one's line again.")

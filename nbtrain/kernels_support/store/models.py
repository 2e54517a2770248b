"""Find the model that a run stands for: its result, its best checkpoint, or its latest weights."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.training.checkpoints import Checkpoint, Checkpoints, Hold, variant_folder


@dataclass(frozen=True)
class FoundModel:
    path: Path
    stage: str
    step: int | None
    """None for a finished stage's result."""


def stage_of(folder: RunFolder, variant: str | None) -> tuple[str, str]:
    """The stage that makes a variant, and the variant's name. By default, the main model of the furthest stage
    reached.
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
    """What `stage_of` will give once the run is done."""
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

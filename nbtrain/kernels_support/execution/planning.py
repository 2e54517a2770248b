"""A run's stages, and what a change on resuming does to them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest
from nbtrain.core.options import declared
from nbtrain.engines.base import Engine
from nbtrain.kernels_support.store import own_engines
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.training.checkpoints import Checkpoints
from nbtrain.training.stage import Stage

_LENGTHS = ("epochs", "episodes", "max_steps")
_EXTENDING = (*_LENGTHS, "max_time", "patience")


@dataclass
class Amendment:
    changes: dict[str, Any] = field(default_factory=dict)
    """Those of the user's that some stage will still act on."""
    implied: dict[str, Any] = field(default_factory=dict)
    """Old limits that have to make way for them."""
    reopened: str | None = None
    """The first finished stage that trains on. All after it start over."""
    notes: list[str] = field(default_factory=list)


def amend(folder: RunFolder, engine: Engine, options: Any, changes: Mapping[str, Any]) -> Amendment:
    """`options` are the run's so far."""
    declarations, amendment = declared(engine.options), Amendment()
    stages = [stage for stage in engine.stages(options) if stage.variants]
    chain = [stage for stage in stages if not stage.after]
    if folder.state()["status"] == "done" and not any(name.endswith(_EXTENDING) for name in changes):
        raise InputError(
            f"{folder.record()['name']} is done. To train it further, give more epochs, max_steps or max_time."
        )
    longer: dict[str, Stage] = {}
    idle: dict[str, str] = {}
    for name in (name for name in changes if name.endswith(_EXTENDING)):
        stage = next((stage for stage in reversed(chain) if name not in stage.ignores), None)
        if stage and folder.result(stage.name):
            if reason := _why_not_longer(folder, stage, name, changes[name], getattr(options, name)):
                idle[name] = reason
            else:
                longer[name] = stage
    first = min(map(stages.index, longer.values()), default=len(stages))
    to_train = [stage for place, stage in enumerate(stages) if place >= first or not folder.result(stage.name)]
    amendment.reopened = stages[first].name if longer else None
    for name, stage in longer.items():
        if name.endswith(_LENGTHS):
            amendment.implied |= _limits_lifted(stage, chain, vars(options) | amendment.implied)
    values = vars(options) | amendment.implied
    for name, value in changes.items():
        # A stage that is derived from another has a length of its own.
        readers = [one for one in to_train if name not in one.ignores and not (one.after and name.endswith(_LENGTHS))]
        overriding = [own for stage in readers if values.get(own := f"{stage.name}_{name}")]
        if not declarations[name].identifies or len(overriding) < len(readers):
            amendment.changes[name] = value
        else:
            reason = f"{overriding[0]} takes its place" if overriding else idle.get(name, "its stage has finished")
            amendment.notes.append(f"{name}={value} changes nothing: {reason}.")
    return amendment


def _why_not_longer(folder: RunFolder, stage: Stage, name: str, value: Any, old: Any) -> str | None:
    last = Checkpoints(folder.stage(stage.name) / "checkpoints").last()
    if last and name.endswith("max_steps") and value <= last.step:
        return f"the {stage.name} stage has already trained {last.step:,} steps"
    if last and name.endswith("epochs") and value <= last.state.get("epoch", 0):
        return f"the {stage.name} stage has already trained {last.state['epoch']:.3g} epochs"
    if value == old and not name.endswith(("max_steps", "epochs")):
        return f"the {stage.name} stage finished with that"
    return None


def _limits_lifted(stage: Stage, chain: list[Stage], values: Mapping[str, Any]) -> dict[str, Any]:
    """The limit that ended a stage would end it again. Later stages keep theirs, under their own flags."""
    shared = [name for name in (*_LENGTHS, "max_time") if name in values and name not in stage.ignores]
    lifted: dict[str, Any] = dict.fromkeys(
        [*shared, *(own for name in shared if (own := f"{stage.name}_{name}") in values)]
    )
    for later in chain[chain.index(stage) + 1 :]:
        for name in shared:
            if (own := f"{later.name}_{name}") in values and values[own] is None:
                lifted[own] = values[name]
    return lifted


def plan(engine: Engine, options: Any, values: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each stage is keyed by its own options and the keys before it."""
    declarations = declared(engine.options)
    keyed = {
        name: inputs[name]["key"] if name in inputs else value
        for name, value in values.items()
        if declarations[name].identifies
    }
    stages: list[dict[str, Any]] = []
    key = inputs.get(own_engines.INPUT, {}).get("key", engine.name)
    for stage in engine.stages(options):
        key = digest(
            [
                [earlier["key"] for earlier in stages if earlier["name"] in stage.after] if stage.after else key,
                stage.name,
                {name: value for name, value in keyed.items() if name not in stage.ignores and value is not None},
            ]
        )
        stages.append(
            {
                "name": stage.name,
                "key": key,
                "variants": list(stage.variants),
                "parallel": stage.parallel,
                "answers": stage.answers,
                "launcher": stage.launcher,
                "after": stage.after,
            }
        )
    return stages

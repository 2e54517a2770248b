"""Whether what a run was trained from is what is there now: for finding it again, sharing its stages and resuming."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nbtrain.core.errors import InputError
from nbtrain.core.options import flag_of
from nbtrain.kernels_support.store import fingerprints, housekeeping, opened_files
from nbtrain.kernels_support.store.folder import RunFolder, resolved_options
from nbtrain.models.bases import weights_sample

if TYPE_CHECKING:  # The supervisor imports this module, and should not pay for pandas.
    from nbtrain.engines.base import Engine
    from nbtrain.kernels_support.store.stored_options import Stored

_WAY_ON = "Put that back, or run the line again to start a new run on the data as it is now."


def arithmetic(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that `resume` may change freely, but that do change the weights. A batch is per process."""
    ranks = options["procs"] * len(options.get("hosts") or [0])
    chosen = {name: options.get(name) or "auto" for name in ("precision", "compile")}
    return chosen | {"ranks": ranks, "deepspeed": options.get("deepspeed")}


def find_same(new: "Stored", runs: list[tuple[RunFolder, dict[str, Any]]]) -> tuple[RunFolder, dict[str, Any]] | None:
    """Return the run that a line means, of those with its options. A stopped one can change its arithmetic."""
    same = [
        (folder, record)
        for folder, record in runs
        if same_inputs(new, record["inputs"], folder.cache) and not any(opened_files.changed_files(folder))
    ]
    exact = (run for run in same if _computes_as(new.options, *run))
    return next(exact, None) or next((run for run in same if run[0].state()["status"] in ("stopped", "failed")), None)


def _computes_as(options: Mapping[str, Any], folder: RunFolder, record: Mapping[str, Any]) -> bool:
    """A run answers to the line that began it, and to one that names what it ended with."""
    asked, ended = arithmetic(options), arithmetic(record["options"])
    resolved = ended | {"precision": resolved_options(folder).get("precision", "auto")}
    return asked in (record["began_with"], ended, resolved)


def same_inputs(new: "Stored", old: Mapping[str, Any], cache: Path) -> bool:
    def same(name: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        if ours["key"] == theirs["key"]:
            if _differ(ours.get("version"), theirs.get("version")):
                return False
            if "linked" not in ours or "linked" not in theirs or _same_set(ours["linked"], theirs["linked"], cache):
                return True
            return fingerprints.set_has_content(new.linked[name], theirs["linked"], cache)
        pairs = list(zip(ours.get("files", ()), theirs.get("files", ()), strict=False))
        return len(pairs) == len(ours.get("files", [0])) == len(theirs.get("files", [0])) and all(
            not _differ(stamp["sha256"], known["sha256"])
            and fingerprints.has_content(Path(stamp["path"]), known, cache)
            for stamp, known in pairs
        )

    return new.inputs.keys() == old.keys() and all(same(name, ours, old[name]) for name, ours in new.inputs.items())


def may_share(record: Mapping[str, Any], other: RunFolder, stage: str) -> bool:
    """Say whether two runs that have a stage's key in common may share its result.

    The stage ignores the inputs whose keys differ.
    """
    theirs, cache = other.record(), other.cache
    if arithmetic(record["options"]) != arithmetic(theirs["options"]) or any(opened_files.changed_files(other, stage)):
        return False
    # What was inferred from the data, such as the positive class, is in no key.
    choices = [dict(choice.partition(" ")[::2] for choice in one["choices"]) for one in (record, theirs)]
    if any(choices[1].get(flag, value) != value for flag, value in choices[0].items()):
        return False
    return _same_linked_inputs(record["inputs"], theirs["inputs"], cache)


def _same_linked_inputs(ours: Mapping[str, Any], theirs: Mapping[str, Any], cache: Path) -> bool:
    pairs = [(own, theirs[name]) for name, own in ours.items() if theirs.get(name, {}).get("key") == own["key"]]
    return not any(
        _differ(own.get("version"), other.get("version"))
        or ("linked" in own and "linked" in other and not _same_set(own["linked"], other["linked"], cache))
        for own, other in pairs
    )


def check_data_unchanged(folder: RunFolder) -> None:
    for described in folder.record()["inputs"].values():
        for stamp in described.get("files", ()):
            path = fingerprints.locate(stamp, folder.path.parent)
            if not fingerprints.has_content(path, stamp, folder.cache):
                raise InputError(_changed(path))
    # A file that was missing is the likeliest reason for resuming at all.
    for path in opened_files.changed_files(folder, or_appeared=False):
        raise InputError(_changed(path))


def check_models_unchanged(folder: RunFolder) -> None:
    """Refuse to go on from other starting weights than the run began with, if it will load them again."""
    stages = [folder.stage(stage["name"]) for stage in folder.record()["stages"] if stage["variants"]]
    has_own_weights = all(any((stage / "checkpoints").glob("[!.]*")) for stage in stages[:1])
    has_begun = any(folder.path.glob("stages/*/checkpoints/[!.]*"))
    for name in housekeeping.model_folders(folder) if has_begun else ():
        if not has_own_weights or housekeeping.still_loads(folder, name):
            check_weights_unchanged(folder, name)


def check_weights_unchanged(folder: RunFolder, name: str) -> None:
    path = housekeeping.model_folders(folder).get(name)
    if path and path.is_dir() and weights_sample(path) != folder.record()["inputs"][name]["weights"]:
        raise InputError(
            f"The weights in {path} have changed since this run began, and it needs the old ones. Put those back, or "
            "run the line again to start from the new ones."
        )


def check_linked_unchanged(engine: "Engine", options: Any, folder: RunFolder) -> None:
    inputs = folder.record()["inputs"]
    for name, sizes in engine.linked_files(options).items():
        for path, size in sizes.items():
            if not os.path.exists(path) or os.path.getsize(path) != size:  # noqa: PTH110, PTH202 - there may be millions
                raise InputError(_changed(Path(path)))
        stamp = inputs[name].get("linked")
        if stamp and not fingerprints.set_has_content(list(sizes), stamp, folder.cache):
            raise InputError(
                f"Some of the files that {getattr(options, name).name} names, in {os.path.commonpath(list(sizes))}, "
                f"have changed since this run began, so it cannot go on. {_WAY_ON}"
            )


def remember_hashes(engine: "Engine", options: Any, folder: RunFolder) -> None:
    """Store the hashes of what was too large to hash at launch."""
    inputs = folder.record()["inputs"]
    for stamp in (stamp for described in inputs.values() for stamp in described.get("files", ())):
        fingerprints.remember_hash(stamp, folder.cache)
    for name, sizes in engine.linked_files(options).items():
        if "linked" in inputs[name]:
            fingerprints.remember_set_hash(list(sizes), inputs[name]["linked"], folder.cache)


def drift_warnings(options: Any, folder: RunFolder) -> list[str]:
    """Warn of what a worker has that is not what the run was launched with, and may yet be harmless."""
    from nbtrain.kernels_support.store import functions

    warnings = []
    for key, described in folder.record()["inputs"].items():
        name, _, part = key.partition(".")
        if not hasattr(options, name):  # It is the engine itself.
            continue
        value = getattr(options, name)[int(part)] if part else getattr(options, name)
        if "function" in described and functions.differs_from(value, described["key"]):
            warnings.append(
                f"{flag_of(name)} comes from a module whose file gives other code or values than the notebook held at "
                "launch, and this run uses the file's. Reload the module, and run the line again."
            )
    return warnings


def _changed(path: Path) -> str:
    return f"{path} has {'changed' if path.exists() else 'gone'} since this run began, so it cannot go on. {_WAY_ON}"


def _differ(ours: Any, theirs: Any) -> bool:
    return bool(ours and theirs and ours != theirs)


def _same_set(ours: fingerprints.Stamp, theirs: fingerprints.Stamp, cache: Path) -> bool:
    hashes = [fingerprints.set_hash(stamp, cache) for stamp in (ours, theirs)]
    return bool(hashes[0] == hashes[1] if all(hashes) else ours["times"] == theirs["times"])

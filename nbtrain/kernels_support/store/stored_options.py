"""Options as they are kept in run.json, with their data snapshotted or stamped, and back again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import write_bytes
from nbtrain.core.options import declared
from nbtrain.data import snapshots
from nbtrain.data.sources import Source
from nbtrain.engines.base import Engine
from nbtrain.kernels_support.store import catalog, fingerprints, functions
from nbtrain.kernels_support.store.folder import ACTIVE, RunFolder
from nbtrain.kernels_support.store.models import find_model, stage_of
from nbtrain.training.options import RUN_PREFIX, Model


@dataclass
class Stored:
    options: dict[str, Any] = field(default_factory=dict)
    """Plain JSON. Data is here by its name only."""
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the options that stand for data or models really refer to. `key` identifies the content."""
    contents: dict[str, bytes] = field(default_factory=dict)
    """Files to write into the run's folder."""

    def write_contents(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, content)


def store(options: Any, root: Path) -> Stored:
    stored = Stored()
    kind: type = type(options)
    for name, option in declared(kind).items():
        value = stored.options[name] = getattr(options, name)
        if isinstance(value, Source):
            stored.options[name] = value.name
            stored.inputs[name] = _store_source(name, value, root, stored)
        elif callable(value):
            stored.options[name] = getattr(value, "__name__", type(value).__name__)
            stored.contents[f"inputs/{name}.pickle"], key = functions.pack(value, option.flag)
            stored.inputs[name] = {"function": f"inputs/{name}.pickle", "key": key}
        elif isinstance(option.type, Model) and value and value.startswith(RUN_PREFIX):
            stored.inputs[name] = _earlier_run(value.removeprefix(RUN_PREFIX))
        elif isinstance(option.type, Model) and value and Path(value).is_absolute():
            stored.inputs[name] = {"key": fingerprints.folder_key(Path(value))}
    return stored


def _store_source(name: str, source: Source, root: Path, stored: Stored) -> dict[str, Any]:
    if source.frame is None:
        stamps = fingerprints.stamp_files(source.paths, root)
        return {"files": stamps, "key": [fingerprints.content_key(stamp) for stamp in stamps]}
    content = stored.contents[f"inputs/{name}.parquet"] = snapshots.to_bytes(source.frame)
    return {"snapshot": f"inputs/{name}.parquet", "key": hashlib.sha256(content).hexdigest()}


def _earlier_run(reference: str) -> dict[str, Any]:
    name, _, variant = reference.partition("/")
    earlier = catalog.find_run(name)
    stage_of(earlier, variant or None)
    record, status = earlier.record(), earlier.state()["status"]
    found = None if status in (*ACTIVE, "done") else find_model(earlier, variant or None)
    if status not in (*ACTIVE, "done") and found is None:
        raise InputError(f"The run {name} {status} before it saved a model. Resume it first.")
    key = [record["created"], record["stages"][-1]["key"], variant, found and found.step]
    return {"run": str(earlier.path), "variant": variant or None, "key": key}


def borrowed_model(folder: RunFolder, name: str) -> Path:
    """Where the supervisor links an earlier run's model, so that this run outlives that one."""
    return folder.path / "inputs" / name


def check_data_unchanged(folder: RunFolder) -> None:
    for described in folder.record()["inputs"].values():
        for stamp in described.get("files", ()):
            path = fingerprints.locate(stamp, folder.path.parent)
            if not fingerprints.has_content(path, stamp, folder.cache):
                raise InputError(
                    f"{path} has {'changed' if path.exists() else 'gone'} since this run began, so it cannot go on. "
                    "Put the file back, or run the line again to start a new run on the data as it is now."
                )


def restore(engine: Engine, folder: RunFolder, *, with_functions: bool = True) -> Any:
    record = folder.record()
    values = dict(record["options"])
    for name, described in record["inputs"].items():
        if "files" in described:
            paths = tuple(fingerprints.locate(stamp, folder.path.parent) for stamp in described["files"])
            values[name] = Source(values[name], paths=paths)
        elif "snapshot" in described:
            values[name] = Source(values[name], frame=snapshots.load(folder.path / described["snapshot"]))
        elif "function" in described and with_functions:
            values[name] = functions.unpack(folder.path / described["function"])
        elif "run" in described:
            values[name] = str(borrowed_model(folder, name))
    return engine.options(**values)


def same_inputs(new: Mapping[str, Any], old: Mapping[str, Any], cache: Path) -> bool:
    def same(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        if ours["key"] == theirs["key"]:
            return True
        pairs = list(zip(ours.get("files", ()), theirs.get("files", ()), strict=False))
        return len(pairs) == len(ours.get("files", [0])) == len(theirs.get("files", [0])) and all(
            not (stamp["sha256"] and known["sha256"] and stamp["sha256"] != known["sha256"])
            and fingerprints.has_content(Path(stamp["path"]), known, cache)
            for stamp, known in pairs
        )

    return new.keys() == old.keys() and all(same(new[name], old[name]) for name in new)

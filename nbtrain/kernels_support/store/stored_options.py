"""Options as they are kept in run.json, with their data snapshotted or stamped, and back again."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain.core.files import write_bytes
from nbtrain.core.options import Option, declared
from nbtrain.data import snapshots
from nbtrain.data.sources import Source
from nbtrain.engines.base import Engine
from nbtrain.kernels_support.store import catalog, earlier_runs, fingerprints, functions
from nbtrain.kernels_support.store.folder import RunFolder
from nbtrain.kernels_support.store.models import find_model
from nbtrain.kernels_support.store.relocation import located_options
from nbtrain.models.bases import weights_sample
from nbtrain.training.options import RUN_PREFIX, Model, RunReference


@dataclass
class Stored:
    options: dict[str, Any] = field(default_factory=dict)
    """Plain JSON. Data is here by its name only."""
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the options that stand for data or models really refer to. `key` identifies the content.

    `version` and `linked` identify more of it. Older runs lack them, so they count only where both sides have them.
    """
    contents: dict[str, bytes] = field(default_factory=dict)
    """Files to write into the run's folder."""
    linked: dict[str, list[str]] = field(default_factory=dict)
    """The files that each option's data refers to."""

    def write_contents(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, content)


def store(engine: Engine, options: Any, root: Path) -> Stored:
    stored = Stored()
    kind: type = type(options)
    for name, option in declared(kind).items():
        value = stored.options[name] = getattr(options, name)
        if isinstance(value, Source):
            stored.options[name] = value.name
            stored.inputs[name] = _store_source(name, value, root, stored)
        elif callable(value):
            stored.options[name] = getattr(value, "__name__", type(value).__name__)
            packed = functions.pack(value, option.flag)
            stored.contents |= {f"inputs/{name}{suffix}": content for suffix, content in packed.files.items()}
            stored.inputs[name] = {"function": f"inputs/{name}.pickle", "key": packed.key, "version": packed.imports}
        elif _names_a_run(option, value):
            stored.inputs[name] = earlier_runs.describe(RunFolder(_found(value).path), value.partition("/")[2])
        elif isinstance(option.type, Model) and value and Path(value).is_absolute():
            folder = Path(value)
            stored.inputs[name] = {
                "key": fingerprints.folder_key(folder),
                "weights": weights_sample(folder),
            }
    for name, sizes in engine.linked_files(options).items():
        stored.linked[name] = list(sizes)
        stored.inputs[name]["linked"] = fingerprints.stamp_set(stored.linked[name])
    return stored


def _store_source(name: str, source: Source, root: Path, stored: Stored) -> dict[str, Any]:
    if source.frame is None:
        stamps = fingerprints.stamp_files(source.paths, root)
        return {"files": stamps, "key": [fingerprints.content_key(stamp) for stamp in stamps]}
    content = stored.contents[f"inputs/{name}.parquet"] = snapshots.to_bytes(source.frame)
    return {"snapshot": f"inputs/{name}.parquet", "key": hashlib.sha256(content).hexdigest()}


def with_runs_found(declarations: Mapping[str, Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Each run:NAME becomes a `RunReference`, since an engine cannot look one up."""
    return {name: _found(value) if _names_a_run(declarations[name], value) else value for name, value in values.items()}


def _names_a_run(option: Option, value: Any) -> bool:
    return isinstance(option.type, Model) and isinstance(value, str) and value.startswith(RUN_PREFIX)


def _found(text: str) -> RunReference:
    name, _, variant = text.removeprefix(RUN_PREFIX).partition("/")
    earlier, reference = catalog.find_run(getattr(text, "path", name)), RunReference(text)
    found = find_model(earlier, variant or None)
    reference.path, reference.options = earlier.path, earlier.record()["options"]
    reference.model = found.path if found else None
    return reference


def borrowed_model(folder: RunFolder, name: str) -> Path:
    """Where the supervisor links an earlier run's model, so that this run outlives that one."""
    return folder.path / "inputs" / name


def restore(engine: Engine, folder: RunFolder, *, with_functions: bool = True) -> Any:
    record = folder.record()
    values = located_options(folder)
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

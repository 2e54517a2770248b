"""Options as they are kept in run.json, with their data snapshotted or stamped, and back again."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from nbtrain.core.files import write_bytes
from nbtrain.core.options import Option, declared
from nbtrain.data import snapshots
from nbtrain.data.findings import Findings
from nbtrain.data.sources import Source
from nbtrain.engines.base import MAPPED, Engine
from nbtrain.engines.marked_split import with_parts
from nbtrain.engines.registry import ENGINES
from nbtrain.kernels_support.store import (
    catalog,
    fingerprints,
    functions,
    models,
    opened_files,
    own_engines,
    signatures,
)
from nbtrain.kernels_support.store.folder import RunFolder, located_options
from nbtrain.kernels_support.store.models import find_model
from nbtrain.models.bases import weights_sample
from nbtrain.training.options import RUN_PREFIX, Borrowed, Model, RunReference


@dataclass
class Stored:
    options: dict[str, Any] = field(default_factory=dict)
    """Plain JSON. Data is here by its name only."""
    inputs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the options that stand for data or models really refer to. `key` identifies the content.

    `version` and `linked` identify more of it. They count only where both sides have them.
    """
    contents: dict[str, bytes] = field(default_factory=dict)
    """Files to write into the run's folder."""
    linked: dict[str, list[str]] = field(default_factory=dict)
    """The files that each option's data refers to."""

    def write_contents(self, folder: Path) -> None:
        (folder / "inputs").mkdir(mode=0o700, exist_ok=True)
        for name, content in self.contents.items():
            write_bytes(folder / name, content)


def store(engine: Engine, options: Any, root: Path) -> Stored:
    stored = Stored()
    kind: type = type(options)
    for name, option in declared(kind).items():
        value = getattr(options, name)
        if isinstance(value, Source) and value.part:  # `restore` parts it again.
            value = value.part.whole if name == "data" else None
        if not _has_parts(option, value):
            stored.options[name] = _store_value(name, option, value, root, stored)
            continue
        parts = {f"{name}.{number}": part for number, part in enumerate(value)}
        kept = {key: _store_value(key, option, part, root, stored) for key, part in parts.items()}
        keys = [stored.inputs[key]["key"] if key in stored.inputs else plain for key, plain in kept.items()]
        stored.options[name], stored.inputs[name] = list(kept.values()), {"key": keys, "parts": len(keys)}
    if engine.name not in ENGINES:
        _store_function(own_engines.INPUT, f"The engine {engine.name}", type(engine), stored)
    for name, sizes in engine.linked_files(options).items():
        stored.linked[name] = list(sizes)
        stored.inputs[name]["linked"] = fingerprints.stamp_set(stored.linked[name])
    return stored


def _has_parts(option: Option, value: Any) -> bool:
    """Say whether the flag holds several models or functions.

    Each is an input of its own, as NAME.0, NAME.1 and so on.
    """
    return isinstance(option.type, Model) and isinstance(value, list)


def _store_value(name: str, option: Option, value: Any, root: Path, stored: Stored) -> Any:
    """Describe what the value refers to, and return what stands for it among the options."""
    if isinstance(value, Source):
        stored.inputs[name] = _store_source(name, value, root, stored)
        return value.name
    if callable(value):
        _store_function(name, option.flag, value, stored)
        return getattr(value, "__name__", type(value).__name__)
    if _names_a_run(option, value):
        stored.inputs[name] = models.describe(RunFolder(_found(value).path), value.partition("/")[2])
    elif isinstance(option.type, Model) and value and Path(value).is_absolute():
        folder = Path(value)
        stored.inputs[name] = {"key": fingerprints.folder_key(folder), "weights": weights_sample(folder)}
    return value


def _store_function(name: str, called: str, function: Callable[..., Any], stored: Stored) -> None:
    packed = functions.pack(function, called)
    stored.contents |= {f"inputs/{name}{suffix}": content for suffix, content in packed.files.items()}
    stored.inputs[name] = {"function": f"inputs/{name}.pickle", "key": packed.key, "version": packed.imports}
    if reads := opened_files.named_nearby(packed.texts):
        stored.inputs[name]["reads"] = reads


def _store_source(name: str, source: Source, root: Path, stored: Stored) -> dict[str, Any]:
    if source.frame is None:
        stamps = fingerprints.stamp_files(source.paths, root)
        return {"files": stamps, "key": [fingerprints.content_key(stamp) for stamp in stamps]}
    content = stored.contents[f"inputs/{name}.parquet"] = snapshots.to_bytes(source.frame)
    described: dict[str, Any] = {"snapshot": f"inputs/{name}.parquet", "key": hashlib.sha256(content).hexdigest()}
    if categorical := [str(name) for name, kind in source.frame.dtypes.items() if kind == "category"]:
        described["categorical"] = categorical  # A snapshot has their plain values.
    if source.essence is None:
        return described
    without = snapshots.to_bytes(source.essence)
    return described | {"key": hashlib.sha256(without).hexdigest(), "version": described["key"]}


def with_runs_found(declarations: Mapping[str, Option], values: Mapping[str, Any]) -> dict[str, Any]:
    """Each run:NAME becomes a `RunReference`, since an engine cannot look one up."""

    def found(option: Option, value: Any) -> Any:
        if _has_parts(option, value):
            return [found(option, part) for part in value]
        return _found(value) if _names_a_run(option, value) else value

    return {name: found(declarations[name], value) for name, value in values.items()}


def _names_a_run(option: Option, value: Any) -> bool:
    return isinstance(option.type, Model) and isinstance(value, str) and value.startswith(RUN_PREFIX)


def _found(text: str) -> RunReference:
    name, _, variant = text.removeprefix(RUN_PREFIX).partition("/")
    earlier, reference = catalog.find_run(getattr(text, "path", name)), RunReference(text)
    if found := find_model(earlier, variant or None):
        signatures.require_for_model(earlier, found.path)
    reference.path, reference.options = earlier.path, earlier.record()["options"]
    reference.model = found.path if found else None
    return reference


def borrowed_model(folder: RunFolder, name: str) -> Path:
    """Return where the supervisor links an earlier run's model, so that this run outlives that one."""
    return folder.path / "inputs" / name


def restore(engine: Engine, folder: RunFolder, *, with_functions: bool = True) -> Any:
    values, inputs = located_options(folder), folder.record()["inputs"]
    restored = {name: _restored(folder, inputs, name, value, with_functions) for name, value in values.items()}
    if restored.get("map"):  # A frame was stored as the function had turned it.
        of_files = [name for name in MAPPED if "files" in inputs.get(name, {})]
        function = restored["map"] if with_functions else StoredMap(folder.path)
        restored |= {name: replace(restored[name], map=function) for name in of_files}
    return with_parts(engine.options(**restored), Findings())


@dataclass
class StoredMap:
    """A run's --map, which can be sent to another process, and is loaded when it is first called."""

    run: Path

    def __call__(self, record: dict[str, Any]) -> Any:
        return self._function(record)

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredMap, (self.run,)

    @cached_property
    def _function(self) -> Any:
        return restore_option(RunFolder(self.run), "map")


def restore_option(folder: RunFolder, name: str) -> Any:
    """Return one option as a worker has it. A function is code from the run's folder, and must be trusted."""
    inputs = folder.record()["inputs"]
    for key, described in inputs.items():
        if key.partition(".")[0] == name and "function" in described:
            signatures.require_for_function(folder, folder.path / described["function"])
    return _restored(folder, inputs, name, located_options(folder).get(name), True)


def _restored(folder: RunFolder, inputs: Mapping[str, Any], name: str, value: Any, with_functions: bool) -> Any:
    described = inputs.get(name, {})
    if "parts" in described:
        return [_restored(folder, inputs, f"{name}.{n}", part, with_functions) for n, part in enumerate(value)]
    if "files" in described:
        paths = tuple(fingerprints.locate(stamp, folder.path.parent) for stamp in described["files"])
        return Source(value, paths=paths)
    if "snapshot" in described:
        return Source(value, frame=snapshots.load(folder.path / described["snapshot"]))
    if "function" in described and with_functions:
        return functions.unpack(folder.path / described["function"])
    if "run" not in described:
        return value
    borrowed = Borrowed(borrowed_model(folder, name))
    borrowed.run = models.folder_of(described, folder.path.parent).path
    return borrowed

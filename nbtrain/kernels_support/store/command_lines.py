"""The line and the YAML file that repeat a run."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.files import write_bytes
from nbtrain.core.flags import FunctionName, config_text
from nbtrain.core.options import Option, Switch, declared, flag_of
from nbtrain.data.sources import Source
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.store import fingerprints
from nbtrain.kernels_support.store.folder import RunFolder, located_options
from nbtrain.training.options import RUN_PREFIX


def line_of(folder: RunFolder, *, public: bool = False) -> str:
    """A `public` line leaves out where this machine's files lie."""
    return _line(folder, _flags(folder, "public" if public else "line"))


def line_going_on(folder: RunFolder) -> str:
    """Return the run's line with its own model as the start."""
    record = folder.record()
    left_out = ("name", *get_engine(record["engine"]).settled_by_model(record["options"]))
    flags = {name: value for name, value in _flags(folder, "line").items() if name not in left_out}
    return _line(folder, flags | {"model": RUN_PREFIX + record["name"]})


def _line(folder: RunFolder, flags: Mapping[str, Any]) -> str:
    engine = folder.record()["engine"]
    options, words = declared(get_engine(engine).options), [f"%{engine}"]
    for name, value in flags.items():
        words += [_word(value)] if name == "data" else _words(name, options.get(name), value)
    return " ".join(words)


def line_with(engine: str, values: Mapping[str, Any]) -> str:
    """Return the line for options that no run has yet."""

    def typed(value: Any) -> Any:
        if isinstance(value, Source):
            return "DATA" if value.name.startswith("the ") else value.name
        if isinstance(value, list):
            return list(map(typed, value))
        return FunctionName(getattr(value, "__name__", "FUNCTION")) if callable(value) else value

    options = declared(get_engine(engine).options)
    values = {**values, **({"memory": f"{values['memory'] / 1e9:g}GB"} if "memory" in values else {})}
    flags = (_words(name, options[name], typed(value)) for name, value in values.items() if name != "data")
    return " ".join([f"%{engine}", _word(typed(values["data"])), *(word for words in flags for word in words)])


def config_of(folder: RunFolder) -> str:
    command = f"nbtrain {folder.record()['engine']} --config FILE"
    return config_text(_flags(folder, "file"), f"{line_of(folder)}\nIn a shell: {command}")


def save_config(folder: RunFolder, path: str | os.PathLike[str]) -> Path:
    target = Path(path).expanduser().resolve()
    if target.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"{path} must end in .yaml, so that no other kind of file is overwritten.")
    try:
        write_bytes(target, config_of(folder).encode())
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}. Give another file.") from None
    return target


def _flags(folder: RunFolder, purpose: str) -> dict[str, Any]:
    """Return what was typed, with what `resume` has changed since."""
    record, located = folder.record(), located_options(folder)
    options = declared(get_engine(record["engine"]).options)
    # Where what was typed is not known, the line spells out all that is not the default.
    given = record["given"] or {
        name: value
        for name, value in located.items()
        if name in options and options[name].identifies and value not in (None, options[name].default)
    }
    flags = ({"data": given["data"]} if "data" in given else {}) | given | record["changed"]
    if record["changed"] and record["options"].get("folds"):  # A line that names a length gets no folds unasked.
        flags |= {name: value for name in ("folds", "stratify") if (value := record["options"].get(name))}
    # These change the weights, though `resume` may change them too. No machine's name is published.
    for name in ("precision", "compile", "deepspeed", "procs", *["hosts", "on"] * (purpose != "public")):
        if name in options and located.get(name) not in (None, options[name].default):
            flags[name] = located[name]
    for name, value in flags.items():
        described = record["inputs"].get(name, {})
        if "parts" in described:
            kinds = (record["inputs"].get(f"{name}.{number}", {}) for number in range(len(value)))
            parts = zip(located[name], kinds, strict=True)
            flags[name] = [FunctionName(part) if "function" in kind else _place(part, purpose) for part, kind in parts]
        elif "function" in described:
            flags[name] = FunctionName(value)
        elif "files" in described or "snapshot" in described:
            flags[name] = _data(folder, value, described, purpose)
        elif isinstance(value, str) and Path(value).is_absolute() and value == record["options"].get(name):
            flags[name] = _place(located[name], purpose)
    return flags


def _place(text: str, purpose: str) -> str:
    return Path(text).name if purpose == "public" and Path(text).is_absolute() else text


def _data(folder: RunFolder, name: str, described: dict[str, Any], purpose: str) -> Any:
    """A line may name the notebook's variable. A file names the run's own copy of it."""
    if name.startswith(("sample:", "hf://")):
        return name
    if purpose == "public":
        return "DATA" if name.startswith("the ") else Path(name).name
    if "snapshot" in described:
        return name if purpose == "line" and name.isidentifier() else str(folder.path / described["snapshot"])
    paths = [fingerprints.locate(stamp, folder.path.parent) for stamp in described["files"]]
    if "*" in name or Path(name).expanduser().absolute() in (paths[0], *paths[0].parents):
        return name
    return str(paths[0]) if len(paths) == 1 else [str(path) for path in paths] if purpose == "file" else _Paths(paths)


class _Paths(list[Path]):
    """Several files that no one pattern names."""


def _words(name: str, option: Option | None, value: Any) -> list[str]:
    flag = flag_of(name)
    if option and isinstance(option.type, Switch):
        return [flag if value else f"--no-{flag[2:]}"]
    if option and option.type.repeats and isinstance(value, dict) and value:
        return [word for key, item in value.items() for word in (flag, _word(f"{key}={json.dumps(item)}"))]
    if option and option.type.repeats and isinstance(value, list):
        joined = ",".join(map(str, value))
        is_joinable = not any(isinstance(item, FunctionName) for item in value) and _splits(option, joined, value)
        return [word for item in ([joined] if is_joinable else value) for word in (flag, _word(item))]
    return [flag, _word(value)]


def _splits(option: Option, joined: str, value: list[Any]) -> bool:
    try:
        return bool(option.convert(joined) == value)
    except ValueError:
        return False


def _word(value: Any) -> str:
    if isinstance(value, _Paths):
        return f"{{[{', '.join(f'Path({str(path)!r})' for path in value)}]}}"
    if isinstance(value, dict | list):
        return f"{{ {value!r} }}"
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    if re.fullmatch(r"(?!--)[\w.,/:=+@-]+", text):
        return text
    if "\n" in text or ("'" in text and '"' in text):
        return f"{{{text!r}}}"
    return f'"{text}"' if "'" in text else f"'{text}'"

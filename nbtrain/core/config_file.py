"""Flags in a YAML file. A value means what it would mean typed after its flag, so `no` and `1.10` stay text."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import InputError
from nbtrain.core.options import Option, find_option

_FUNCTION_TAG = "!function"


class FunctionName(str):
    """Stands for a notebook's function, which a file can only name."""


class _Loader(yaml.SafeLoader):
    pass


class _Dumper(yaml.SafeDumper):
    pass


for _kind in (_Loader, _Dumper):  # YAML 1.1 takes 1e-3 for text.
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+[eE][-+]?\d+$"), list("-+0123456789"))
_Dumper.add_representer(FunctionName, lambda dumper, name: dumper.represent_scalar(_FUNCTION_TAG, name))


def with_config(options: Mapping[str, Option], given: Mapping[str, Any], swept: Iterable[str] = ()) -> dict[str, Any]:
    """The `given` values on top of those in the file that their `config` names, less any that are `swept`."""
    given = dict(given)
    if (path := given.pop("config", None)) is None:
        return given
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"--config takes the path of a YAML file, not a {type(path).__name__}.")
    given = {word: value for word, value in given.items() if value is not None}
    return _read(path, options, {find_option(options, word, as_flag=False).name for word in (*given, *swept)}) | given


def config_text(values: Mapping[str, Any], comment: str) -> str:
    heading = "".join(f"# {line}\n" for line in re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", comment).splitlines())
    flags = {name.replace("_", "-"): value for name, value in values.items()}
    return heading + yaml.dump(flags, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1000)


def _read(path: str | os.PathLike[str], options: Mapping[str, Option], overridden: set[str]) -> dict[str, Any]:
    try:
        loader = _Loader(Path(path).expanduser().read_bytes())
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} must have a flag on each line, as in `epochs: 3`.")
        values: dict[str, Any] = {}
        for key, node in root.value:
            try:
                option = find_option(options, str(key.value).removeprefix("--"), as_flag=False)
                if option.name in values:
                    raise InputError(f"{key.value} is given twice. Keep one.")
                if option.name == "config":
                    raise InputError("One file cannot name another.")
                values[option.name] = None if option.name in overridden else _checked(option, _value(loader, node))
            except InputError as error:
                raise InputError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror} (looked from {Path.cwd()}).") from None
    except yaml.MarkedYAMLError as error:
        place = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{place}: {error.problem}. Put text that has : or # in quotes.") from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{path} is not YAML text. Save it as UTF-8, with a flag on each line.") from None
    return {name: value for name, value in values.items() if value is not None}


def _value(loader: _Loader, node: yaml.Node) -> Any:
    if node.tag == _FUNCTION_TAG:
        raise InputError(f"A file cannot hold the function {node.value}. Give this flag beside --config.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(loader, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise InputError(f"The tag {node.tag} means nothing here. Put the value in quotes.")
    return None if node.tag.endswith(":null") else node.value


def _checked(option: Option, value: Any) -> Any:
    """Converted here only so that a mistake is told with its line. Data is left, since that may mean a download."""
    if option.type.metavar.startswith("DATA"):
        return [Path(str(item)) for item in value] if isinstance(value, list) else value
    if value is not None:
        option.convert(value)
    return value

"""Turn the words of a line, or a YAML file of flags, into option values, and options into help."""

import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nbtrain.core.errors import InputError
from nbtrain.core.options import Option, Repeated, Switch, find_option

_FIRST_GROUPS, _LAST_GROUPS = ("Data", "Task", "Model", "Training"), ("Evaluation", "Reading files", "Placement", "Run")
"""An engine's own groups come between these."""
_FUNCTION_TAG = "!function"


@dataclass(frozen=True)
class Word:
    value: Any
    """Text, or any object if the word was a whole `{expression}`."""
    bare: bool = True
    """Typed with no quotes or substitution, so that it may be a flag or name a variable."""

    @property
    def is_flag(self) -> bool:
        return self.bare and self.value.startswith("--")


def wants_help(words: Sequence[Word]) -> bool:
    return any(word.bare and word.value in ("--help", "-h") for word in words)


def parse_flags(
    words: Sequence[Word],
    options: Mapping[str, Option],
    *,
    positional: str,
    resolve: Callable[[Option, Word], Any] = lambda _, word: word.value,
) -> dict[str, Any]:
    """Return the values by option name, not yet converted. A word with no flag before it goes to `positional`."""
    values: dict[str, Any] = {}
    queue = list(words)
    while queue:
        word = queue.pop(0)
        if not word.is_flag:
            if positional in values or positional not in options:
                raise InputError(
                    f"{word.value!r} belongs to no flag. Put a value that has spaces in quotes, "
                    "and write a list as a,b."
                )
            values[positional] = resolve(options[positional], word)
            continue
        name, equals, attached = word.value[2:].partition("=")
        found, negated = _find(options, name)
        if isinstance(found.type, Switch):
            values[found.name] = (found.convert(attached) if equals else True) != negated
            continue
        if not equals and (not queue or queue[0].is_flag):
            raise InputError(f"--{name} needs a value: {found.flag} {found.type.metavar}")
        value = resolve(found, Word(attached) if equals else queue.pop(0))
        if found.type.repeats:
            values.setdefault(found.name, Repeated()).append(value)
        else:
            values[found.name] = value
    return values


def _find(options: Mapping[str, Option], name: str) -> tuple[Option, bool]:
    if name[:3] in ("no-", "no_"):
        switch = options.get(name[3:].replace("-", "_"))
        if switch and isinstance(switch.type, Switch):
            return switch, True
    return find_option(options, name, as_flag=True), False


def signature(found: Option) -> str:
    if isinstance(found.type, Switch) and found.default is not False:
        return f"{found.flag}, --no-{found.flag[2:]}"
    return f"{found.flag} {found.type.metavar}".strip()


def description(found: Option) -> str:
    text = found.help
    if found.default is not None and not isinstance(found.default, bool):
        text += f" Default: {found.default:g}." if isinstance(found.default, float) else f" Default: {found.default}."
    if found.aliases:
        text += " Also " + ", ".join(f"--{alias}" for alias in found.aliases) + "."
    return text


def grouped(options: Mapping[str, Option]) -> dict[str, list[Option]]:
    """Return the flags under their headings, in reading order."""
    flags = [found for found in options.values() if found.name != "data"]
    present = dict.fromkeys(found.group for found in flags)
    own = [group for group in present if group not in (*_FIRST_GROUPS, *_LAST_GROUPS)]
    groups = [group for group in (*_FIRST_GROUPS, *own, *_LAST_GROUPS) if group in present]
    return {group: [found for found in flags if found.group == group] for group in groups}


def help_text(command: str, summary: str, options: Mapping[str, Option]) -> str:
    lines = [f"{command} DATA [flags]", "", summary, "", *textwrap.wrap(f"DATA: {options['data'].help}", 110)]
    return "\n".join([*lines, *flags_help(options)])


def flags_help(options: Mapping[str, Option]) -> list[str]:
    lines = []
    for group, members in grouped(options).items():
        lines += ["", f"{group}:"]
        for found in members:
            head = f"  {signature(found)}"
            if len(head) > 28:
                lines.append(head)
                head = ""
            lines += textwrap.wrap(description(found), 110, initial_indent=head.ljust(30), subsequent_indent=" " * 30)
    return lines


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
    """Return the `given` values on top of those in the file that their `config` names, less any that are `swept`."""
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
    """Convert the value here, only so that a mistake is told with its line.

    Data is left, since that may mean a download.
    """
    if option.type.metavar.startswith("DATA"):
        return [Path(str(item)) for item in value] if isinstance(value, list) else value
    if value is not None:
        option.convert(value)
    return value

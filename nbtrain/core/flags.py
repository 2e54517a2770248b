"""Turn the words of a magic line or a shell command into option values, and options into help."""

import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.core.option_types import Repeated, Switch
from nbtrain.core.options import Option, find_option

_FIRST_GROUPS, _LAST_GROUPS = ("Data", "Task", "Model", "Training"), ("Evaluation", "Reading files", "Placement", "Run")
"""An engine's own groups come between these."""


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
    """Values by option name, not yet converted. A word with no flag before it goes to `positional`."""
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
    """The flags under their headings, in reading order."""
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

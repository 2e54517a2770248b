"""Options are declared once, as dataclass fields. Flags, keywords, help and docs all derive from them."""

import dataclasses
from collections.abc import Mapping
from functools import cache
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.option_types import OptionType


@dataclasses.dataclass(frozen=True)
class Option:
    name: str
    default: Any
    type: OptionType
    help: str
    group: str
    aliases: tuple[str, ...]
    identifies: bool
    """False for flags of placement, display or waiting, which do not make a line a different run."""
    changeable: bool
    """Whether `resume` may change it."""

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    def convert(self, value: Any) -> Any:
        try:
            return self.type.convert(value)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{'DATA' if self.name == 'data' else self.flag} {error}") from None


def option(
    default: Any,
    type: OptionType,
    help: str,
    *,
    group: str,
    aliases: tuple[str, ...] = (),
    identifies: bool = True,
    changeable: bool = False,
) -> Any:
    """Declare a dataclass field as an option."""
    declaration = Option("", default, type, help, group, aliases, identifies, changeable or not identifies)
    return dataclasses.field(default=default, metadata={"option": declaration})


def redeclared(base: type, name: str, **changes: Any) -> Any:
    """A base class's option with another type, default or help."""
    declaration = dataclasses.replace(declared(base)[name], **changes)
    return dataclasses.field(default=declaration.default, metadata={"option": declaration})


@cache
def declared(*classes: type) -> dict[str, Option]:
    """The options of the given dataclasses, by name. A subclass withdraws one by making it a plain field."""
    return {
        field.name: dataclasses.replace(field.metadata["option"], name=field.name)
        for cls in classes
        for field in dataclasses.fields(cls)
        if "option" in field.metadata
    }


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_option(options: Mapping[str, Option], word: str, *, as_flag: bool) -> Option:
    """The option with this name or alias."""
    spellings = {spelling: found for found in options.values() for spelling in (found.name, *found.aliases)}
    name = word.replace("-", "_")
    if name in spellings:
        return spellings[name]
    if as_flag:
        hint = did_you_mean(flag_of(name)[2:], (flag_of(known)[2:] for known in spellings)).replace("mean ", "mean --")
        raise InputError(f"There is no flag --{word}.{hint} --help lists them all.")
    raise InputError(f"There is no option {word}.{did_you_mean(name, spellings)}")


def convert_given(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """Check the given values and file them under their real names. None means "not given"."""
    converted: dict[str, Any] = {}
    for word, value in given.items():
        found = find_option(options, word, as_flag=False)
        if found.name in converted:
            raise InputError(f"{found.name} is given twice, once as {word}. Keep one.")
        if value is not None:
            converted[found.name] = found.convert(value)
    return converted

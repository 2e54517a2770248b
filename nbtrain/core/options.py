"""Options are declared once, as dataclass fields of some kind. Flags, keywords, help and docs all derive from them."""

import dataclasses
import inspect
import json
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean


class OptionType:
    metavar = "TEXT"
    repeats = False

    def convert(self, value: Any) -> Any:
        """Return the checked value. A ValueError's message completes the sentence "--flag ..."."""
        raise NotImplementedError

    def takes_variable(self, value: object) -> bool:
        """Say whether a bare word that names a notebook variable with this value stands for the variable."""
        return False

    def suggestions(self) -> tuple[str, ...]:
        """Return the values to offer on tab completion."""
        return ()


@dataclass
class Text(OptionType):
    metavar: str = "TEXT"

    def convert(self, value: Any) -> str:
        if not isinstance(value, str | numbers.Number):
            raise ValueError(f"takes text, not a {type(value).__name__}.")
        return str(value)


class Switch(OptionType):
    metavar = ""

    def convert(self, value: Any) -> bool:
        word = str(value).lower()
        if word not in ("true", "false", "yes", "no", "1", "0"):
            raise ValueError(f"is either true or false, not {value!r}.")
        return word in ("true", "yes", "1")


@dataclass
class Number(OptionType):
    min: float | None = None
    above: float | None = None
    max: float | None = None
    metavar: str = "X"

    def convert(self, value: Any) -> float:
        try:
            number = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError):
            number = math.nan
        if not math.isfinite(number):
            raise ValueError(f"takes a number, not {value!r}.")
        if self.min is not None and number < self.min:
            raise ValueError(f"must be {self.min:g} or more, not {value}.")
        if self.above is not None and number <= self.above:
            raise ValueError(f"must be more than {self.above:g}, not {value}.")
        if self.max is not None and number > self.max:
            raise ValueError(f"must be {self.max:.10g} or less, not {value}.")
        return number


@dataclass
class Integer(Number):
    min: float | None = 1
    metavar: str = "N"

    def convert(self, value: Any) -> int:
        number = super().convert(value)
        if not number.is_integer():
            raise ValueError(f"takes a whole number, not {value!r}.")
        return int(number)


class Choice(OptionType):
    def __init__(self, *choices: str) -> None:
        self.choices = choices
        self.metavar = "|".join(choices)

    def convert(self, value: Any) -> str:
        if str(value) not in self.choices:
            hint = did_you_mean(str(value), self.choices)
            raise ValueError(f"is one of {', '.join(self.choices)}, not {value!r}.{hint}")
        return str(value)

    def suggestions(self) -> tuple[str, ...]:
        return self.choices


class Duration(OptionType):
    """Seconds, from a number or from text such as 90s, 10m or 1h30m."""

    metavar = "TIME"
    _PART = re.compile(r"(\d+(?:\.\d+)?)\s*(d|h|min|m|s|$)\s*")

    def convert(self, value: Any) -> float:
        text = str(value.total_seconds() if isinstance(value, timedelta) else value).strip().lower()
        units = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
        seconds = sum(float(amount) * units[unit] for amount, unit in self._PART.findall(text))
        if self._PART.sub("", text) or seconds <= 0:
            raise ValueError(f"takes a time such as 90s, 10m or 1h30m, not {value!r}.")
        return seconds


class Size(OptionType):
    """Bytes, from text such as 16GB or 500MiB, or from a number of bytes."""

    metavar = "SIZE"

    def convert(self, value: Any) -> int:
        found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower())
        size = found and float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
        if not size or size < 1e6:
            raise ValueError(f"takes a size with its unit, such as 16GB or 500MB, not {value!r}.")
        return int(size)


@dataclass
class Names(OptionType):
    """A list given as a,b,c or by repeating the flag."""

    metavar: str = "A,B"
    repeats = True

    def convert(self, value: Any) -> list[str]:
        if isinstance(value, str):
            return value.split(",")
        if isinstance(value, Repeated):
            return [name for part in value for name in Names.convert(self, part)]
        return [Text().convert(item) for item in (value if hasattr(value, "__iter__") else [value])]


class Columns(Text):
    """One or more names of columns, kept as they were typed, since a name may hold a comma."""

    def convert(self, value: Any) -> str:
        is_several = hasattr(value, "__iter__") and not isinstance(value, str)
        return ",".join(Names().convert(value)) if is_several else super().convert(value)


class Texts(OptionType):
    """A list of free texts, which are never split at commas."""

    repeats = True

    def convert(self, value: Any) -> list[str]:
        if isinstance(value, str) or not hasattr(value, "__iter__"):
            return [Text().convert(value)]
        return [text for item in value for text in self.convert(item)]

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, list | tuple) or type(value).__name__ == "Series"


class Settings(OptionType):
    """A dictionary, given as repeated key=value pairs or as JSON."""

    metavar = "KEY=VALUE"
    repeats = True

    def convert(self, value: Any) -> dict[str, Any]:
        if isinstance(value, list | tuple):
            return {key: item for part in value for key, item in self.convert(part).items()}
        if isinstance(value, str) and isinstance(parsed := _literal(value), dict):
            value = parsed
        if isinstance(value, Mapping):
            try:
                return dict(json.loads(json.dumps(dict(value))))
            except TypeError as error:
                raise ValueError(f"takes only numbers, text, lists and dictionaries: {error}.") from None
        key, equals, text = str(value).partition("=")
        if not equals or not key.strip():
            raise ValueError("takes key=value.")
        return {key.strip().replace("-", "_"): _literal(text)}

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, Mapping)


class Function(OptionType):
    metavar = "FUNCTION"

    def __init__(self, *arguments: str) -> None:
        """Take the names of what the function will be called with, in order."""
        self.arguments = arguments

    def convert(self, value: Any) -> Any:
        if not callable(value):
            raise ValueError(f"takes a function defined in the notebook, and {value!r} is not one.")
        if inspect.iscoroutinefunction(value):
            raise ValueError("takes a plain function, and this one is async. Wrap it in one that calls asyncio.run.")
        try:
            signature = inspect.signature(value)
        except (ValueError, TypeError):  # Compiled functions may not say.
            return value
        try:
            signature.bind(*self.arguments) if self.arguments else None
        except TypeError:
            bare = [one.replace(annotation=one.empty, default=one.empty) for one in signature.parameters.values()]
            raise ValueError(
                f"is called as f({', '.join(self.arguments)}), and {getattr(value, '__name__', 'this one')} "
                f"takes {inspect.Signature(bare)}."
            ) from None
        return value

    def takes_variable(self, value: object) -> bool:
        return callable(value)


class Repeated(list[Any]):
    """The values of a flag that may be given several times on one line."""


def _literal(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text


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
    """Return a base class's option with another type, default or help."""
    declaration = dataclasses.replace(declared(base)[name], **changes)
    return dataclasses.field(default=declaration.default, metadata={"option": declaration})


@cache
def declared(*classes: type) -> dict[str, Option]:
    """Return the options of the given dataclasses, by name. A subclass withdraws one by making it a plain field."""
    return {
        field.name: dataclasses.replace(field.metadata["option"], name=field.name)
        for cls in classes
        for field in dataclasses.fields(cls)
        if "option" in field.metadata
    }


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_option(options: Mapping[str, Option], word: str, *, as_flag: bool) -> Option:
    """Return the option with this name or alias."""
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

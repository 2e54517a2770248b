"""Split a magic line into words, then substitute Python values word by word.

IPython's own expansion gives up on the whole line at one unknown name, and turns a value with spaces into
several arguments. Here quotes group, a backslash is an ordinary character, and `{expression}` and `$name`
are substituted outside quotes only.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.flags import Word

_VARIABLE = re.compile(r"\$([^\W\d]\w*)")
_ATTACHED_FLAG = re.compile(r"--[\w-]+=")
_GAP = re.compile(r"(?:\s|\\\n|#[^\n]*)*")


def split_line(line: str, namespace: Mapping[str, Any]) -> list[Word]:
    words: list[Word] = []
    position = _skip_gap(line, 0)
    while position < len(line):
        flag = _ATTACHED_FLAG.match(line, position)
        word, position = _read_word(line, flag.end() if flag else position, namespace)
        if flag and (word.bare or isinstance(word.value, bool)):
            words.append(Word(f"{flag[0]}{word.value}"))
        else:
            words += [Word(flag[0][:-1]), word] if flag else [word]
        position = _skip_gap(line, position)
    return words


def _skip_gap(line: str, position: int) -> int:
    gap = _GAP.match(line, position)
    return gap.end() if gap else position


def _read_word(line: str, start: int, namespace: Mapping[str, Any]) -> tuple[Word, int]:
    parts: list[Any] = []
    bare, position = True, start
    while position < len(line) and not line[position].isspace():
        character = line[position]
        # An apostrophe inside a word, as in O'Brien.csv, opens no quotation.
        if character == '"' or (character == "'" and (position == start or line[position - 1] in "=,\"'")):
            end = line.find(character, position + 1)
            if end < 0:
                raise InputError(
                    f"The quote that opens at {line[position : position + 30]} is never closed. Add a {character}."
                )
            parts.append(line[position + 1 : end])
            bare, position = False, end + 1
        elif line.startswith(("{{", "}}", "$$"), position):
            parts.append(character)
            bare, position = False, position + 2
        elif character == "{" or line.startswith("${", position):
            opening = line.index("{", position)
            end = _closing_brace(line, opening)
            parts.append(_evaluate(line[opening + 1 : end], namespace))
            bare, position = False, end + 1
        elif variable := _VARIABLE.match(line, position):
            parts.append(_look_up(variable[1], namespace))
            bare, position = False, variable.end()
        else:
            parts.append(character)
            position += 1
    return Word(parts[0] if len(parts) == 1 else "".join(map(str, parts)), bare), position


def _closing_brace(line: str, opening: int) -> int:
    depth, quote = 0, ""
    for position in range(opening, len(line)):
        character = line[position]
        if quote:
            quote = "" if character == quote and line[position - 1] != "\\" else quote
        elif character in "'\"":
            quote = character
        elif character in "{}":
            depth += 1 if character == "{" else -1
            if not depth:
                return position
    raise InputError(
        f"The brace that opens at {line[opening : opening + 30]} is never closed. For a plain brace, use quotes."
    )


def _evaluate(source: str, namespace: Mapping[str, Any]) -> Any:
    expression, _, form = source.rpartition(":")
    try:
        try:
            code = compile(source.strip(), "<magic line>", "eval")
        except SyntaxError:
            if re.match(r"\s*['\"].*?['\"]\s*:", source):
                return f"{{{source}}}"  # JSON, which the flag will parse.
            return format(eval(expression.strip(), dict(namespace)), form)
        return eval(code, dict(namespace))
    except NameError as error:
        raise InputError(
            f"{{{source}}}: there is no variable {error.name}.{did_you_mean(error.name or '', _public(namespace))}"
        ) from None
    except Exception as error:
        raise InputError(
            f"{{{source}}} raised {type(error).__name__}: {error}. For plain braces, use quotes."
        ) from None


def _look_up(name: str, namespace: Mapping[str, Any]) -> Any:
    if name in namespace:
        return namespace[name]
    if name in os.environ:
        return os.environ[name]
    raise InputError(
        f"${name}: there is no such variable.{did_you_mean(name, _public(namespace))} For a plain $, "
        "write $$ or use quotes."
    )


def _public(namespace: Mapping[str, Any]) -> list[str]:
    return [name for name in namespace if not name.startswith("_")]

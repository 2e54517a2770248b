"""Lines that begin with their label: those of fastText, and those of libFM, libSVM and libFFM."""

import math
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading

# fastText's own data sets put " , " after the label.
_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?:\s+,\s+|\s+|$)")
_LINE = re.compile(r"\s*[+-]?[\d.]+(\s+(\w+:){1,2}[\d.eE+-]+)+\s*(#.*)?", re.DOTALL)


def is_fasttext(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, newline=None) as file:
        lines = [line for line in islice(file.read(1 << 20).splitlines(), 50) if line.strip()]
    return sum(bool(_LABEL.search(line)) for line in lines) > len(lines) / 2


def read_fasttext(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    reading.declared.roles |= {"task": "classify", "text": "text", "label": "label"}
    with open_text(path, reading.hints.encoding, newline=None) as file:
        for line in filter(None, map(str.strip, file)):
            labels = list(dict.fromkeys(_LABEL.findall(line)))
            yield {
                "text": _LABEL.sub("", line).strip(),
                "label": labels if len(labels) > 1 else next(iter(labels), None),
            }


def is_libfm(path: Path, encoding: str | None) -> bool:
    with open_text(path, encoding, newline=None) as file:
        lines = [line for line in islice(file, 3) if line.strip() and not line.startswith("#")]
    return bool(lines) and all(_LINE.fullmatch(line) for line in lines)


def read_libfm(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """Return a `label`, and a list of `features` or a list for each field. A value other than 1 follows its index."""
    with open_text(path, reading.hints.encoding, newline=None) as file:
        for number, line in enumerate(file, 1):
            if not (words := line.partition("#")[0].split()):
                continue
            record: dict[str, Any] = {"label": words[0]}
            for word in words[1:]:
                *names, text = word.split(":")
                try:
                    if not math.isfinite(value := float(text)):
                        raise ValueError
                    if value and names[-1]:
                        feature = names[-1] if value == 1 else f"{names[-1]}:{text}"
                        record.setdefault(f"field{names[0]}" if len(names) > 1 else "features", []).append(feature)
                except (ValueError, IndexError):
                    raise InputError(
                        f"{path}, line {number}: {word!r} is not index:value. Mend or remove it."
                    ) from None
            yield record

"""fastText's lines for classification: __label__NAME, and a text."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading

# fastText's own data sets put " , " after the label.
_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?:\s+,\s+|\s+|$)")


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

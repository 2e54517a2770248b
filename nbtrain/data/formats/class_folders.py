"""A folder for each class, with a text file for each row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.errors import listing
from nbtrain.data.encodings import open_text
from nbtrain.data.formats.reading import Reading
from nbtrain.data.sources import suffix_of

_UNLABELLED = ("unsup", "unlabelled", "unlabeled")


def files_of_classes(paths: Sequence[Path]) -> list[Path]:
    """The text files in sibling folders. None unless that is the layout, apart from a few files beside the folders."""
    roots = Counter(path.parent.parent for path in paths)
    root = roots.most_common(1)[0][0] if roots else None
    inside = [path for path in paths if path.parent.parent == root]
    is_layout = (
        len({path.parent for path in inside}) > 1
        and all(suffix_of(path) in (".txt", ".md") for path in inside)
        and all(root in (path.parent, path.parent.parent) for path in paths)
    )
    return inside if is_layout else []


def read_class_folders(paths: Sequence[Path], reading: Reading) -> Iterator[dict[str, Any]]:
    inside = files_of_classes(paths)
    reading.declared.roles |= {"task": "classify", "text": "text", "label": "label"}
    reading.declared.note(
        f"Each file in {inside[0].parent.parent.name} is a row, labelled by its folder. --task lm reads a corpus."
    )
    if beside := sorted(path.name for path in set(paths) - set(inside)):
        reading.declared.note(f"Left out the files that are in no class's folder: {listing(beside)}.")
    for path in inside:
        with open_text(path, reading.hints.encoding, newline=None) as file:
            text = file.read().removesuffix("\n")
        yield {"text": text, "label": None if path.parent.name.lower() in _UNLABELLED else path.parent.name}

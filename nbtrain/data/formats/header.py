"""Decide where a table starts, and whether its first row holds column names or data."""

import re

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_SENTENCE_ENDS = ".!?。！？"
_USUAL_NAMES = {
    *("id", "index", "text", "label", "labels", "sentence", "review", "target", "class", "category", "score"),
    *("title", "content", "comment", "message", "question", "answer", "prompt", "sentiment", "rating"),
}


def table_start(records: list[list[str]], width: int, known_columns: tuple[str, ...]) -> int:
    """The position of the first record that is not a title. Spreadsheets pad titles with empty fields."""
    typed = {column.casefold() for column in known_columns if column and not column.isdigit()}
    for position, record in enumerate(records[:10] if width > 1 else ()):
        if len(record) == width and typed and typed <= {field.strip().casefold() for field in record}:
            return position
    for position, record in enumerate(records[:10]):
        if record[0].startswith("# ") and width > 1:
            continue
        filled = sum(bool(field.strip()) for field in record)
        # pandas writes an empty name above its index, so a record that starts empty is no title.
        if width == 1 or filled > 1 or (filled and not record[0].strip()):
            return position
    return 0


def has_header(first: list[str], rest: list[list[str]], known_columns: tuple[str, ...] = ()) -> bool:
    """`known_columns` are names that the user has typed, or that the training data had."""
    names = [field.strip() for field in first]
    typed = {column.strip().casefold() for column in known_columns if not column.isdigit()}
    if typed & {name.casefold() for name in names}:
        return True
    if len(names) > 1 and names in ([str(n) for n in range(len(names))], ["", *map(str, range(len(names) - 1))]):
        return True
    if len(names) == 1 and " " in names[0]:
        return False
    # A header may be repeated further down, which must not make its names look like values.
    rows = [row for row in rest if row != first and len(row) == len(first)]
    votes = sum(_vote(name, [row[position].strip() for row in rows]) for position, name in enumerate(names))
    return votes >= 0


def _vote(name: str, values: list[str]) -> float:
    """Positive if this field stands out from the column below it as a name does."""
    values = [value for value in values if value]
    if not name:
        return 0
    if name in values:
        return -2
    if name.casefold() in _USUAL_NAMES:
        return 2
    if values and sum(bool(_NUMBER.fullmatch(value)) for value in values) >= 0.9 * len(values):
        return -1 if _NUMBER.fullmatch(name) else 2
    if len(values) >= 20 and len(set(values)) <= len(values) / 10:
        return 1.5
    if name[-1] in _SENTENCE_ENDS and sum(value[-1] in _SENTENCE_ENDS for value in values) > len(values) / 2:
        return -1
    reads_as_prose = len(name) > 40 or name.count(" ") >= 3 or name[-1] in ".!。！" or "，" in name
    return -1 if reads_as_prose or _NUMBER.fullmatch(name) else 0

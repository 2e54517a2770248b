"""Find the columns that the user named, and tell what kind of thing a column holds."""

import re
from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from nbtrain.core.errors import InputError, counted, did_you_mean, listing
from nbtrain.data.tables.fields import fields_of
from nbtrain.data.tables.table import Table
from nbtrain.data.values import is_list, is_missing, printed

_ID_NAME = re.compile(r"(^|[\W_])(id|idx|index|uid|uuid|guid)$|^unnamed: \d+$", re.IGNORECASE)
_PROFILED_ROWS, _PROFILED_CHARACTERS = 2000, 20_000


def match_column(frame: pd.DataFrame, name: str) -> str | None:
    """The column of that name, allowing for case and padding."""
    if name in frame.columns:
        return name
    matches = [column for column in frame.columns if column.casefold() == name.strip().casefold()]
    return matches[0] if len(matches) == 1 else None


def find_column(table: Table, name: str, flag: str) -> str:
    if (column := match_column(table.frame, name)) is not None:
        return column
    columns = column_names(table)
    hint = did_you_mean(name, columns)
    if name.isdigit() and not all(column.isdigit() for column in columns):
        hint += " If the first row is data and not a header, add --no-header."
    raise InputError(f"{table.name} has no column {name!r} (for {flag}).{hint} Its columns: {listing(columns, 20)}.")


def column_names(table: Table) -> list[str]:
    """All that a flag may name: the columns, or the fields of those that hold objects."""
    head = table.frame.iloc[:100]
    return [
        field
        for name, column in head.items()
        for field in (fields_of(column) if any(isinstance(value, Mapping) for value in column) else [str(name)])
    ]


def find_columns(table: Table, names: list[str], flag: str) -> list[str]:
    if (with_comma := match_column(table.frame, ",".join(names))) is not None:
        return [with_comma]
    return [find_column(table, name, flag) for name in names]


def named_as(columns: list[str], names: tuple[str, ...]) -> list[str]:
    """The columns that have one of these names, in the order of the names."""
    return sorted((name for name in columns if name.casefold() in names), key=lambda name: names.index(name.casefold()))


def split_names(frame: pd.DataFrame, names: str) -> list[str]:
    """a,b,c as columns, whose own names may hold commas."""
    parts, found = names.split(","), []
    while parts:
        count = next((count for count in range(len(parts), 0, -1) if match_column(frame, ",".join(parts[:count]))), 1)
        found.append(",".join(parts[:count]))
        parts = parts[count:]
    return found


def quoted(*names: str) -> str:
    """Column names as they must be typed after a flag."""
    text = ",".join(names)
    return text if re.fullmatch(r"[\w.,/:-]+", text) else f"'{text}'" if '"' in text else f'"{text}"'


def spread(column: pd.Series) -> pd.Series:
    """Present values from all through the column, since files are often sorted."""
    sample = column.iloc[:: max(1, len(column) // _PROFILED_ROWS)]
    return sample[~is_missing(sample)]


def holds_lists(column: pd.Series) -> bool:
    sample = spread(column)
    return column.dtype == object and len(sample) > 0 and all(is_list(value) for value in sample)


def holds_prose(column: pd.Series) -> bool:
    """Varied text of several words, or of several characters in a script that has no spaces."""
    sample = spread(column)
    if not len(sample) or sum(isinstance(value, str) for value in sample) < 0.9 * len(sample):
        return False
    texts = [text[:_PROFILED_CHARACTERS] for text in printed(sample)]
    wordy = sum(
        (" " in text.strip() and sum(map(str.isalpha, text[:40])) > 3) or (len(text) > 3 and max(text) > "\u2e7f")
        for text in texts
    )
    average_words = sum(text.count(" ") + 1 for text in texts) / len(texts)
    return wordy > 0.5 * len(texts) and (len(set(texts)) > 0.3 * len(texts) or average_words > 4)


def is_named_as_id(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def is_identifier(column: pd.Series) -> bool:
    sample = spread(column)
    distinct = len(set(printed(sample)))
    if is_named_as_id(str(column.name)):
        return distinct > len(sample) / 2
    is_unique = len(sample) > 20 and distinct == len(sample)
    return is_unique and (
        not pd.api.types.is_numeric_dtype(column) or (column.dtype.kind in "iu" and column.is_monotonic_increasing)
    )


def align(
    table: Table, wanted: list[str], trained_on: list[str], label: str | None, *, from_file: bool
) -> pd.DataFrame:
    """The table with the `wanted` columns under the names that they had in the training data, `trained_on`."""
    frame, width = table.frame, table.frame.shape[1]
    unnamed = all(column.isdigit() for column in frame.columns)
    layouts = [trained_on, [column for column in trained_on if column != label], wanted]
    if not from_file and not all(column.isdigit() for column in trained_on):
        layouts.reverse()  # A list of tuples comes in the order of the flags.
    is_lone_text = width == len(wanted) == 1 and not pd.api.types.is_numeric_dtype(frame.iloc[:, 0])
    if unnamed or (is_lone_text and frame.columns[0] not in trained_on):
        for layout in layouts:
            if len(layout) == width and set(wanted) <= set(layout):
                return frame.set_axis(layout, axis=1)
        raise InputError(
            f"{table.name} has {counted(width, 'unnamed column')}, and the model needs {listing(wanted)}."
            + " Give a list that has a tuple for each row." * (not from_file and width < len(wanted))
        )
    return frame.rename(columns={find_column(table, name, "the model"): name for name in wanted})


def align_table(table: Table, wanted: list[str], trained_on: list[str], label: str | None, *, from_file: bool) -> Table:
    frame = align(table, wanted, trained_on, label, from_file=from_file)
    names = dict(zip(table.frame.columns, frame.columns, strict=True))
    return replace(table, frame=frame, written={names[name]: column for name, column in table.written.items()})

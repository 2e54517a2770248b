"""A table with its columns: finding those that the user named, what each holds, and the marks that leave rows out."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, UnknownLayout, counted, did_you_mean, listing
from nbtrain.data.formats.reading import Declared
from nbtrain.data.kinds import TEXT, Kind, bare_name, is_named_as_id, kind_of, spread
from nbtrain.data.sources import Part
from nbtrain.data.values import SPREADSHEET_ERRORS, is_list, is_nested, is_several, leaves, printed

VERDICT = "answer"
"""Prodigy's column for whether the annotator accepted a row."""
_VERDICTS = ("accept", "reject", "ignore")
_STATUSES = {"discarded", "submitted", "validated", "draft", "default", "edited", "pending", "completed"}
_ROLES = {
    3: {"neg", "negative", "negatives"},
    2: {"target", "tgt", "trg", "translation", "translated", "output", "hypothesis", "answer", "msgstr", "2"},
    0: {"source", "src", "original", "input", "premise", "query", "question", "anchor", "prompt", "instruction", "1"},
}
_MOST_FIELDS = 200


@dataclass
class Table:
    name: str
    frame: pd.DataFrame
    """A file's rows are numbered from 0, as pandas numbers them. A frame keeps its index."""
    whole: bool = True
    declared: Declared = field(default_factory=Declared)
    written: dict[str, pd.Series] = field(default_factory=dict)
    """The columns that were given a type, as the file has them."""
    _kinds: dict[str, Kind] = field(default_factory=dict, init=False, repr=False)

    @property
    def notes(self) -> list[str]:
        return self.declared.notes

    def kind(self, name: str) -> Kind:
        """Return what a column holds, as --types says or else as its values do."""
        if name not in self._kinds:
            column = self.written.get(name, self.frame[name]).rename(name)
            self._kinds[name] = self.declared.kinds.get(name) or kind_of(column)
        return self._kinds[name]

    def texts(self, names: Iterable[str]) -> list[str]:
        """Return those of these columns that hold prose."""
        return [name for name in names if self.kind(name).name == TEXT]

    def as_written(self, names: Iterable[str]) -> pd.DataFrame:
        """Return the frame with these columns as text for a model: `$1,200.50` and `007` are not numbers there."""
        texts = {name: self.written[name].array for name in names if name in self.written}
        return self.frame.assign(**texts) if texts else self.frame


def has_verdicts(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> bool:
    """Say whether the frame has a column of verdicts that is not among those `used` as the text or the target."""
    if VERDICT not in frame.columns or VERDICT in used:
        return False
    answers = frame[VERDICT].dropna()
    return pd.api.types.infer_dtype(answers) == "string" and bool(answers.isin((*_VERDICTS, "")).all())


def rejected(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> np.ndarray:
    return frame[VERDICT].isin(_VERDICTS[1:]).to_numpy() if has_verdicts(frame, used) else np.zeros(len(frame), bool)


def discarded(frame: pd.DataFrame, used: Iterable[str | None] = ()) -> dict[str, np.ndarray]:
    """Find Argilla's columns for the status of a record or of its responses, and the rows that each has discarded."""
    marks = {}
    for name in frame.columns:
        if re.search(r"(^|[.-])status$", str(name)) and name not in used:
            cells = (cell if is_list(cell) else [cell] if isinstance(cell, str) else [] for cell in frame[name])
            statuses = [{str(status).casefold() for status in cell} for cell in cells]
            if all(own <= _STATUSES for own in statuses):
                marks[name] = np.array([own == {"discarded"} for own in statuses], dtype=bool)
    return {name: rows for name, rows in marks.items() if rows.any()}


def unheeded_marks(frame: pd.DataFrame, unused: Iterable[str]) -> list[str]:
    """Warn of unread columns that may mean "do not learn this", and may mean something else."""
    warnings = []
    for name in (name for name in unused if name in frame.columns):
        cells, key = frame[name].astype(str).str.casefold(), name.casefold()
        if key in ("weight", "sample_weight") and (count := int(cells.isin(("0", "0.0")).sum())):
            warnings.append(
                f"{name} is 0 in {counted(count, 'row')}, used like any other. To leave them out, drop them."
            )
    return warnings


def marked_rows(frame: pd.DataFrame, used: Iterable[str | None]) -> dict[str, np.ndarray]:
    """Return, by reason, the rows that an annotator turned down, or that have a spreadsheet's error."""
    names = [name for name in used if name in frame.columns]
    marks = {f"whose {VERDICT} is reject or ignore": rejected(frame, names)}
    marks |= {f"whose {name} is discarded": rows for name, rows in discarded(frame, names).items()}
    for name in names:
        cells = frame[name]
        if cells.dtype == object:
            cells = cells.map(lambda cell: cell if isinstance(cell, str) else None)
        if pd.api.types.infer_dtype(cells) == "string" and (errors := cells.str.strip().isin(SPREADSHEET_ERRORS)).any():
            marks[f"with the spreadsheet error {listing(cells[errors].unique())} in {name}"] = errors.to_numpy()
    return {reason: rows for reason, rows in marks.items() if rows.any()}


def without(frame: pd.DataFrame, reasons: Mapping[str, np.ndarray]) -> tuple[np.ndarray, dict[str, pd.Index]]:
    """Return a mask of the rows that stay, and the index of the others under the first reason that holds for each."""
    kept, dropped = np.ones(len(frame), dtype=bool), {}
    for reason, rows in reasons.items():
        dropped[reason] = frame.index[rows & kept]
        kept &= ~rows
    return kept, dropped


def fields_of(column: pd.Series) -> list[str]:
    """Return a column's fields. One whose keys are themselves data is one field."""
    name, found = str(column.name), dict[str, None]()
    for value in column.tolist() if column.dtype == object else ():
        if not isinstance(value, str) and is_nested(value):
            found |= leaves(value, name)
            if len(found) > _MOST_FIELDS:
                return [name]
    return [field for field in found if field != name] or [name]


def unused_fields(table: Table, used: Iterable[str | None]) -> list[str]:
    """`used` are columns or nested fields, each with all that it holds."""
    read = {*filter(None, used), *discarded(table.frame)}
    inside = tuple(f"{name}." for name in read)
    unused = [
        field
        for name, column in table.frame.items()
        if name not in read
        for field in fields_of(column)
        if field == name or not (field in read or field.startswith(inside))
    ]
    return list(dict.fromkeys([*unused, *table.declared.skipped]))


def field_values(column: pd.Series, path: str) -> pd.Series:
    """Return what each of a column's objects holds at a.b, or None. A list of objects gives a list."""

    def find(value: Any, keys: list[str]) -> Any:
        if keys and is_several(value):
            return [find(item, keys) for item in value]
        return value if not keys else find(value.get(keys[0]), keys[1:]) if isinstance(value, Mapping) else None

    return pd.Series(
        [find(value, path.split(".")) for value in column.tolist()],
        column.index,
        dtype=object,
        name=f"{column.name}.{path}",
    )


def with_fields(frame: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
    """Return the frame with a column for each of these names that is a field of another column's objects."""
    for name in names:
        outer, _, path = name.partition(".")
        if path and name not in frame.columns and outer in frame.columns and frame[outer].dtype == object:
            values = field_values(frame[outer], path)
            frame = frame.assign(**{name: values.infer_objects().array}) if values.notna().any() else frame
    return frame


def match_column(frame: pd.DataFrame, name: str) -> str | None:
    """Return the column of that name, allowing for case and padding."""
    if name in frame.columns:
        return name
    matches = [column for column in frame.columns if name.strip().casefold() in (column.casefold(), bare_name(column))]
    return matches[0] if len(matches) == 1 else None


def find_column(table: Table, name: str, flag: str) -> str:
    if (column := match_column(table.frame, name)) is not None:
        return column
    columns = column_names(table)
    hint = did_you_mean(name, columns)
    if name.isdigit() and not all(column.isdigit() for column in columns):
        hint += " If the first row is data and not a header, add --no-header."
    error = InputError if hint or flag == "--features" else UnknownLayout
    raise error(f"{table.name} has no column {name!r} (for {flag}).{hint} Its columns: {listing(columns, 20)}.")


def column_names(table: Table) -> list[str]:
    """Return all that a flag may name: the columns, or the fields of those that hold objects."""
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
    """Return the columns that have one of these names, in the order of the names. A field goes by its last name."""
    # Only where all are fields of one object, or else meta.label would vie with label.
    is_opened = (
        len({name.partition(".")[0] if "." in name else None for name in columns if not is_named_as_id(name)}) == 1
    )
    own = {name: bare_name(name.rpartition(".")[2] if is_opened else name) for name in columns}
    return sorted((name for name in columns if own[name] in names), key=lambda name: names.index(own[name]))


def by_role(names: list[str]) -> list[str]:
    """Order the sides of a pair or a triplet by their names, as far as those tell: what is given comes first."""

    def rank(name: str) -> int:
        words = set(re.findall(r"[a-z]+|\d+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold()))
        return next((rank for rank, known in _ROLES.items() if words & known and not name.isdigit()), 1)

    return sorted(names, key=rank)


def split_names(frame: pd.DataFrame, names: str) -> list[str]:
    """Return a,b,c as columns, whose own names may hold commas."""
    parts, found = names.split(","), []
    while parts:
        count = next((count for count in range(len(parts), 0, -1) if match_column(frame, ",".join(parts[:count]))), 1)
        found.append(",".join(parts[:count]))
        parts = parts[count:]
    return found


def quoted(*names: str) -> str:
    """Write column names as they must be typed after a flag."""
    text = ",".join(names)
    return text if re.fullmatch(r"[\w.,/:-]+", text) else f"'{text}'" if '"' in text else f'"{text}"'


def holds_lists(column: pd.Series) -> bool:
    sample = spread(column)
    return column.dtype == object and len(sample) > 0 and all(is_list(value) for value in sample)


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
    """Return the table with the `wanted` columns under the names that they had in the training data, `trained_on`."""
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
            f"{table.name} has {counted(width, 'unnamed column')}, and the model needs {listing(wanted, 30)}."
            + " Give a DataFrame, or a list that has a tuple for each row." * (not from_file and width < len(wanted))
        )
    return frame.rename(columns={find_column(table, name, "the model"): name for name in wanted})


def align_table(table: Table, wanted: list[str], trained_on: list[str], label: str | None, *, from_file: bool) -> Table:
    frame = align(table, wanted, trained_on, label, from_file=from_file)
    names = dict(zip(table.frame.columns, frame.columns, strict=True))
    return replace(table, frame=frame, written={names[name]: column for name, column in table.written.items()})


def marks_in(frame: pd.DataFrame, column: str) -> pd.Series:
    """Return a column or a nested field as words in small letters. JSON may leave it out of some records."""
    cells = with_fields(frame, [column]).reindex(columns=[column])[column]
    return cells.astype(str).str.strip().str.casefold().where(cells.notna(), "")


def is_in_part(frame: pd.DataFrame, part: Part) -> np.ndarray:
    return marks_in(frame, part.column).isin(part.values).to_numpy()


def rows_of_part(frame: pd.DataFrame, part: Part) -> pd.DataFrame:
    return frame[is_in_part(frame, part)].drop(columns=part.column, errors="ignore")

"""The user's own ids of users or items, and the numbers from 0 that stand for them."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pandas as pd

from nbtrain.data.columns import Table
from nbtrain.engines.widedeep.data.cells import as_text

UNKNOWN = -1
_LARGEST_INTEGER = 2.0**63


def ids_in(table: Table, name: str) -> pd.Series:
    """Return a column as ids. A file's `1.10` stays that text, and whole numbers that a gap made floats are whole."""
    column = table.frame[name]
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).infer_objects()
    if column.dtype.kind != "f":
        return column
    present = column.dropna()
    if ((present % 1 == 0) & (present.abs() < _LARGEST_INTEGER)).all():
        return column.astype("Int64")
    return table.written.get(name, column)


def keys_of(ids: pd.Series) -> pd.Index:
    """Return the text by which ids are matched, so that 7, 7.0 and "7" are one id."""
    if pd.api.types.is_integer_dtype(ids):
        return pd.Index(ids.astype("str"))
    is_text = pd.api.types.infer_dtype(ids) == "string"
    texts = ids.astype("str") if is_text else pd.Series([as_text(one) for one in ids.tolist()], dtype="str")
    return pd.Index(texts.str.strip().str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True))


def _unpadded(keys: pd.Index) -> pd.Index:
    return pd.Index(keys.str.replace(r"^0+(\d+)$", r"\1", regex=True))


class Ids:
    def __init__(self, values: pd.Series) -> None:
        """`values` are distinct, and each one's position is its number."""
        self.values = values.reset_index(drop=True)

    @classmethod
    def of(cls, ids: pd.Series) -> "Ids":
        """Number the ids by their own order, which the order of the rows does not change."""
        distinct = ids.drop_duplicates()
        if isinstance(distinct.dtype, pd.Int64Dtype):
            distinct = distinct.astype("int64")
        keys = keys_of(distinct)
        return cls(distinct[~keys.duplicated()].iloc[keys.drop_duplicates().argsort()])

    def __len__(self) -> int:
        return len(self.values)

    def find(self, ids: pd.Series) -> np.ndarray:
        """Return each id's number, or UNKNOWN. An id is found even if one side has lost its leading zeros."""
        places, distinct = pd.factorize(ids, use_na_sentinel=False)
        keys = keys_of(pd.Series(distinct))
        numbers = self._keys.get_indexer(keys)
        if (is_lost := numbers == UNKNOWN).any() and self._unpadded_keys.is_unique:
            numbers[is_lost] = self._unpadded_keys.get_indexer(_unpadded(keys[is_lost]))
        return np.asarray(numbers[places])

    def with_more(self, ids: pd.Series) -> "Ids":
        """Return these ids, followed by the new ones among `ids` in the same type where they fit it."""
        new = Ids.of(ids[self.find(ids) == UNKNOWN]).values
        if new.empty:
            return self
        keys = keys_of(new).to_series()
        if pd.api.types.is_string_dtype(self.values):
            new = keys
        elif pd.api.types.is_integer_dtype(self.values) and keys.str.fullmatch(r"0|[1-9]\d{0,17}").all():
            new = keys.astype(self.values.dtype)
        is_alike = new.dtype == self.values.dtype
        return Ids(pd.concat([part if is_alike else part.astype(object) for part in (self.values, new)]))

    def texts(self, numbers: Iterable[int]) -> list[str]:
        return list(keys_of(self.values.iloc[list(numbers)]))

    @cached_property
    def _keys(self) -> pd.Index:
        return keys_of(self.values)

    @cached_property
    def _unpadded_keys(self) -> pd.Index:
        return _unpadded(self._keys)

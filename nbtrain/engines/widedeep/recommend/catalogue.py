"""All that a model knows of its users and items besides their events: ids, titles, and signs from the tables."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix, diags

from nbtrain.data import snapshots
from nbtrain.engines.widedeep.data.signs import Rows, take_signs
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN, Ids
from nbtrain.engines.widedeep.recommend.log import Log
from nbtrain.engines.widedeep.table import distinct


@dataclass
class Signs:
    """Some slots' signs, for each of a number of rows."""

    counts: np.ndarray
    """Rows x slots. Each is at least 1."""
    signs: np.ndarray

    @classmethod
    def of(cls, rows: Rows) -> "Signs":
        return cls(rows.counts, rows.signs)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.counts.sum(1, dtype=np.int64))])

    def take(self, rows: np.ndarray) -> "Signs":
        return Signs(self.counts[rows], take_signs(self.signs, self.starts, rows.astype(np.int64)))

    def after(self, counts: np.ndarray, signs: np.ndarray) -> "Signs":
        """Return the rows with one more slot in front."""
        places = np.repeat(self.starts[:-1], counts)
        return Signs(np.column_stack([counts, self.counts]).astype(np.uint16), np.insert(self.signs, places, signs))

    def traits(self) -> csr_matrix:
        """Return rows x signs as TF-IDF, in rows of length 1. A sign that one row has, or all, links nothing."""
        signs, columns = distinct(self.signs)
        present = csr_matrix((np.ones(len(columns), np.float32), columns, self.starts), (len(self.counts), len(signs)))
        present.sum_duplicates()
        rows = np.bincount(present.indices, minlength=len(signs))
        is_shared = (rows > 1) & (rows < len(self.counts))
        weighted = present.sign()[:, is_shared].multiply(np.log(len(self.counts) / rows[is_shared])).tocsr()
        lengths = np.sqrt(np.ravel(weighted.multiply(weighted).sum(1)))
        return csr_matrix(diags(1 / lengths.clip(1e-9)) @ weighted, dtype=np.float32)


@dataclass
class Catalogue:
    users: Ids
    items: Ids
    titles: pd.Series | None
    is_listed: np.ndarray
    """Which items the table of items has. Those can be recommended without having events."""
    is_common: np.ndarray
    """Which items have a sign of their own. The network would only memorise the few events of the others."""
    user_signs: Signs
    """It has one more row than there are users, of missing values, for a user that is UNKNOWN."""
    item_signs: Signs

    @cached_property
    def user_traits(self) -> csr_matrix:
        return self.user_signs.traits()[:-1]

    @cached_property
    def item_traits(self) -> csr_matrix:
        return self.item_signs.traits()

    def traits_of_users(self, users: np.ndarray) -> csr_matrix:
        return csr_matrix(diags((users != UNKNOWN).astype(np.float32)) @ self.user_traits[users])

    def tastes(self, history: Log, weights: np.ndarray) -> csr_matrix:
        """Return the weighted mean of the traits of each user's items."""
        totals = np.bincount(history.users, np.abs(weights), history.shape[0]).clip(1e-9)
        return csr_matrix(history.matrix(weights / totals[history.users]) @ self.item_traits)

    def save(self, folder: Path) -> None:
        items = pd.DataFrame({"id": self.items.values, "is_listed": self.is_listed, "is_common": self.is_common})
        snapshots.save(items if self.titles is None else items.assign(title=self.titles), folder / "items.parquet")
        snapshots.save(pd.DataFrame({"id": self.users.values}), folder / "users.parquet")
        for name, signs in (("user", self.user_signs), ("item", self.item_signs)):
            np.savez(folder / f"{name}-signs.npz", counts=signs.counts, signs=signs.signs)

    @classmethod
    def load(cls, folder: Path) -> "Catalogue":
        def signs(name: str) -> Signs:
            with np.load(folder / f"{name}-signs.npz") as arrays:
                return Signs(**arrays)

        users, items = (snapshots.load(folder / f"{name}.parquet") for name in ("users", "items"))
        marks = items["is_listed"].to_numpy(), items["is_common"].to_numpy()
        return cls(Ids(users["id"]), Ids(items["id"]), items.get("title"), *marks, signs("user"), signs("item"))

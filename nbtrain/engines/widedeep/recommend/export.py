"""How a recommender is handed over: as a folder that `nbtrain.open_model` opens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.columns import Table, align
from nbtrain.export.exporter import CHECKED_ROWS, Call, Exporter, Menu, Trial, as_source, sampled
from nbtrain.export.usage import Usage, through_nbtrain

_FORMAT = "nbtrain"
_NOTES = """\
`predict` gives each user's ten best items. `model.recommend(users, k=10)` gives them as a table with ranks and scores.

**This folder holds your data:** the ids of all users and items, the items' titles, and each user's events. It needs
them to recommend. Share it only where you would share the log."""


class RecommendExporter(Exporter):
    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        return {_FORMAT: {}}

    def choose(self, format: str | None = None) -> dict[str, Any]:
        if format not in (None, _FORMAT):
            raise InputError(
                f"A recommender has no format {format}, since it is more than a network. Leave format out. "
                "To serve it without nbtrain, store the table that recommend gives for all users."
            )
        return {"format": _FORMAT}

    def columns(self) -> tuple[str, ...]:
        return (self.notes["recommender"]["columns"]["user"],)

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        """Only the lists are compared. The model has learned its evaluation events, so those give it no metric."""
        if rows.empty:
            return Trial([], None)
        (user,), trained_on = self.columns(), self.notes["recommender"]["columns"]["all"]
        users = align(Table("check_data", rows), [user], trained_on, None, from_file=True)[[user]]
        return Trial(sampled(users.dropna().drop_duplicates(), most or CHECKED_ROWS).to_dict("records"), None)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        return list(call("predict", as_source(pd.DataFrame(inputs)))["prediction"])

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        return [*super().write(call, folder, choice), "It holds every user's id and events, so share it with care."]

    def usage(self, export: Path, format: str) -> Usage:
        return through_nbtrain(dict.fromkeys(self.columns(), "a user's id"), None, _NOTES)

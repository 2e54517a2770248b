"""Recommend with a saved model, and score it on other events."""

import numbers
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.columns import align_table, match_column
from nbtrain.data.reader import read_table
from nbtrain.data.sources import Source
from nbtrain.data.split import sample_positions
from nbtrain.engines.predictor import UNSEEN_LABEL_ROWS, Predictor
from nbtrain.engines.widedeep.recommend.data import names_of, read_events
from nbtrain.engines.widedeep.recommend.ids import UNKNOWN, ids_in, keys_of
from nbtrain.engines.widedeep.recommend.metrics import DISCOUNTS, MEASURES, TOP, Truth, as_lists
from nbtrain.engines.widedeep.recommend.model import RETRIEVAL, Recommender
from nbtrain.models.folders import NOTES
from nbtrain.training.evaluation import Evaluation, Measures

_OFFERED_USERS, _SHOWN_HISTORY = 20, 10


class RecommendPredictor(Predictor):
    unit = "event"

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._folder, self._model = folder, Recommender.load(folder)
        self._model.check_cancelled = lambda: self.check_cancelled()  # The server sets a new one for each call.
        self._columns, self._catalogue = self._model.notes.columns, self._model.catalogue

    def recommend(self, users: Source | list[Any], k: int = TOP, now: bool = False) -> pd.DataFrame:
        """Return a row for each of the `k` best items of each user. A user who is named twice is answered once."""
        asked = self._users_in(users) if isinstance(users, Source) else pd.Series(users, dtype=object).infer_objects()
        asked = asked[~keys_of(asked).duplicated()]
        items, scores = self._model.top(self._catalogue.users.find(asked), _checked(k), at_end=bool(now))
        rows, places = np.nonzero(items != UNKNOWN)
        return pd.DataFrame(
            {
                "user": asked.array[rows],
                "item": self._catalogue.items.values.array[items[rows, places]],
                "rank": places + 1,
                "score": scores[rows, places],
            }
        )

    def answers(self, source: Source, k: int = TOP) -> pd.DataFrame:
        """`prediction` is the list of the `k` best items for the row's user, and `history` counts their events."""
        asked = self._users_in(source)
        users, rows = np.unique(self._catalogue.users.find(asked), return_inverse=True)
        lists = as_lists(self._model.top(users, _checked(k))[0], self._catalogue.items)
        sizes = np.where(users == UNKNOWN, 0, self._model.log.sizes[users])
        return pd.DataFrame({"prediction": [lists[row] for row in rows], "history": sizes[rows]}, asked.index)

    def _users_in(self, source: Source) -> pd.Series:
        """A table of one column holds users, whatever that column is called."""
        table, user = read_table(source, self.hints, known_columns=[self._columns.user]), self._columns.user
        if table.frame.shape[1] == 1 and (user.isdigit() or not match_column(table.frame, self._columns.item)):
            return ids_in(table, table.frame.columns[0])
        from_file = source.frame is None
        return ids_in(align_table(table, [user], self._columns.all, self._columns.label, from_file=from_file), user)

    @property
    def measures(self) -> Measures:
        return MEASURES

    @property
    def headlines(self) -> list[str]:
        return list(MEASURES)

    def evaluation(self, source: Source) -> Evaluation:
        """Score what `recommend` gives. The run's own held-out events are put to the model as it was without them."""
        events = read_events(source, self._columns, self.hints)
        model, given = self._model, Truth.of(events, self._columns, self._catalogue.users, self._catalogue.items)
        if not len(truth := given.without_repeats(model.log)):
            if not len(truth := given.without_repeats(model.log.take(~model.is_held))):
                raise InputError(
                    f"The model has learned every event of {source.name}, and never recommends what a user has had. "
                    "Give later events."
                )
            model = model.as_evaluated
        result = truth.evaluation(model.top(truth.asked, TOP)[0], self._catalogue.items)
        counts = {"repeated_rows": len(given) - len(truth), UNSEEN_LABEL_ROWS: int((truth.items == UNKNOWN).sum())}
        result.metrics |= {"users": len(truth.asked)} | {name: count for name, count in counts.items() if count}
        return result

    def merits(self, evaluation: Evaluation) -> np.ndarray:
        return np.asarray(DISCOUNTS[evaluation.tally["rank"]])

    def importance(self, source: Source | None) -> pd.DataFrame:
        raise InputError("A recommender has no importance. The panel's Results tab scores each of its methods alone.")

    def native(self) -> Any:
        return self._model

    def export(self, folder: Path, format: str = "") -> None:
        """Write what answering needs, which leaves out the optimiser's state, and a network that is not used."""
        shutil.copytree(self._folder / RETRIEVAL, folder / RETRIEVAL)
        shutil.copy2(self._folder / NOTES, folder)
        if self._model.notes.uses_network:
            shutil.copytree(self._folder / "dense", folder / "dense")
            self._model.table.export(folder)

    def playground(self) -> dict[str, Any]:
        """Offer users whose histories are long enough to show a taste."""
        sizes = self._model.log.sizes
        users = np.flatnonzero(sizes >= min(_SHOWN_HISTORY, np.quantile(sizes[sizes > 0], 0.75)))
        offered = self._catalogue.users.texts(users[sample_positions(len(users), _OFFERED_USERS, 0)])
        return {"mode": "recommend", "examples": offered}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        users = self._catalogue.users.find(pd.Series(texts[:1], dtype="str"))
        had, (items, scores) = self._model.log.after_all(users).history.items, self._model.top(users, TOP)

        def named(items: np.ndarray) -> list[str]:
            return names_of(items[items != UNKNOWN], self._catalogue.items, self._catalogue.titles)

        offered = list(zip(named(items[0]), scores[0].tolist(), strict=False))
        yield {"recommendation": {"events": len(had), "history": named(had[::-1][:_SHOWN_HISTORY]), "items": offered}}


def _checked(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, numbers.Integral) or k < 1:
        raise InputError(f"k is the number of items for each user, which is 1 or more, not {k!r}.")
    return int(k)

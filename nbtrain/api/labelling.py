"""Label rows in the notebook, in the order that teaches a classifier most."""

import io
import threading
import time
from collections import defaultdict
from collections.abc import Mapping, MutableSet
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.api import notebook
from nbtrain.api.label_inputs import Photos, Texts
from nbtrain.api.model import open_saved
from nbtrain.core.errors import InputError, counted, listing
from nbtrain.core.files import digest, write_bytes
from nbtrain.core.options import Names, Switch, Text, convert_given, declared, option
from nbtrain.data.columns import Table, find_column, named_as
from nbtrain.data.copies import copy_numbers
from nbtrain.data.labels import label_key
from nbtrain.data.reader import read_table
from nbtrain.data.sources import Data, ReadHints, Source
from nbtrain.data.values import is_blank, is_several, typed
from nbtrain.engines.finetune import asking
from nbtrain.engines.finetune.columns import LABEL_NAMES
from nbtrain.engines.finetune.inference import lone_images, text_columns
from nbtrain.engines.finetune.ridge import standardised
from nbtrain.kernels_support.serving.model_client import end_servers
from nbtrain.kernels_support.store import catalog
from nbtrain.training import review
from nbtrain.training.options import Model

_QUEUED_ROWS = 8


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    data: Source = option(
        None, Data(), "A variable or a file with a text or an image in each row, or a folder of images.", group="Data"
    )
    text: str | None = option(None, Text("COLUMN"), "The column of text. Default: inferred.", group="Data")
    image: str | None = option(None, Text("COLUMN"), "The column of images. Default: inferred.", group="Data")
    label: str | None = option(
        None, Text("COLUMN"), "The column for the labels, which may have some already. Default: label.", group="Data"
    )
    classes: list[str] | None = option(
        None, Names("A,B"), "The labels to offer. More can be added later.", group="Data"
    )
    model: str | None = option(None, Model(), "The encoder that compares the texts or the images.", group="Model")
    panel: bool = option(True, Switch(), "Show the panel in a notebook.", group="Run")


@dataclass(frozen=True)
class _Fit:
    """What the model makes of the labels at some moment."""

    queue: list[int] = field(default_factory=list)
    scores: np.ndarray | None = None
    score: asking.Score | None = None


def label(data: Any = None, **options: Any) -> "Labelling":
    """Label the rows of a table that teach most. The keywords are the flags of `%label --help`."""
    return start_labelling({"data": data, **options})


def start_labelling(given: Mapping[str, Any]) -> "Labelling":
    options = LabelOptions(**convert_given(declared(LabelOptions), given))
    if options.data is None:
        raise InputError("Say what to label: a variable or a file, as in %label tickets --classes bug,question.")
    labelling = Labelling(options)
    if options.panel and notebook.is_present():
        notebook.show(labelling.panel())
    return labelling


class Labelling:
    """The labels of a table so far. Each is saved as it is given, and the same line finds them again."""

    def __init__(self, options: LabelOptions) -> None:
        named = filter(None, [options.text, options.image, options.label])
        self._inputs, self._label = _inputs_and_label(
            read_table(options.data, ReadHints(), known_columns=named), options
        )
        self._frame, self._texts, column = self._inputs.frame, self._inputs.identities, self._inputs.column
        own = self._frame.get(self._label, pd.Series(None, self._frame.index, dtype=object))
        if any(map(is_several, own)):
            raise InputError(f"{self._label} holds lists, and %label gives a row one label. Name a new --label column.")
        self._own = own.astype(object).where(~is_blank(own), None)
        self._root, self._offered = catalog.runs_root(), options.classes or []
        known_by = self._frame.assign(**{self._label: self._own, column: self._inputs.keyed})
        self._keys = review.row_keys(known_by, [column], [self._label])
        self._classes: dict[str, Any] = {}
        self._labels = {
            position: self._class_of(cell) for position, cell in enumerate(self._own.tolist()) if cell is not None
        }
        for name in typed(pd.Series(self._offered, dtype=object)).tolist():
            self._class_of(name)
        self._skipped: MutableSet[int] = set()
        self._recall()
        self._pool = self._drawn_pool()
        self._lock, self._fitter, self._fit = threading.Lock(), ThreadPoolExecutor(1), _Fit()
        encoders = [options.model] if options.model else self._inputs.encoders()
        self._vectors = self._fitter.submit(self._encoded, encoders)
        self._fitting = self._fitter.submit(self._refit)

    @property
    def classes(self) -> list[Any]:
        return list(self._classes.values())

    @property
    def labelled(self) -> pd.DataFrame:
        """Return the rows that have a label so far, to train on."""
        positions = sorted(self._labels)
        labels = pd.Series([self._classes[self._labels[position]] for position in positions], dtype=object)
        return self._frame.iloc[positions].assign(**{self._label: labels.infer_objects().array})

    def next(self, n: int = 1) -> pd.DataFrame:
        """Return the rows to label next, under their own index and with the model's `guess`."""
        if not isinstance(n, int | np.integer) or n < 1:
            raise InputError(f"next takes how many rows you want, such as 10, and not {n!r}.")
        vectors, known = self._vectors.result(), self._known()
        scores = asking.class_scores(vectors, known.labels)
        rows = asking.next_rows(vectors, known, scores, n)
        positions = self._filled(self._pool[rows].tolist(), n)
        guesses = [self._guess(scores, position) for position in positions]
        return self._frame.iloc[positions].assign(guess=pd.Series(guesses, dtype=object).array)

    def set(self, index: Any, label: Any) -> None:
        """Record a row's label, which may be of a new class. None takes back what you gave it."""
        if not pd.api.types.is_hashable(index):
            raise InputError("set takes the index of one row, and its label. For several rows, call it for each.")
        positions = self._frame.index.get_indexer_for(pd.Index([index]))
        if len(positions) > 1:
            raise InputError(f"Several rows have the index {index!r}. Label data with reset_index(drop=True).")
        if positions[0] < 0:
            raise InputError(f"No row has the index {index!r}. Take one from next(), such as {self._frame.index[0]!r}.")
        self.decide(int(positions[0]), "undo" if label is None else "relabel", label)

    def panel(self) -> Any:
        from nbtrain.widgets.labelling import LabellingPanel

        return LabellingPanel(self.view, self.decide)

    def decide(self, position: int, action: str, label: Any = None) -> None:
        """Save a decision on the row at this position, and refit in the background. To drop a row is to skip it."""
        if action not in ("relabel", "drop", "undo") or not 0 <= position < len(self._frame):
            raise InputError("A decision is relabel, drop or undo, on one of the data's rows.")
        if action == "relabel" and (is_several(label) or is_blank(pd.Series([label], dtype=object))[0]):
            raise InputError(f"A label is one word or number, such as {listing(self.classes[:1] or ['yes'])}.")
        value = label.item() if isinstance(label, np.generic) else label
        made = {"action": action, "row": self._keys[position], "time": time.time()}
        made |= {"index": str(self._frame.index[position]), "classes": self._offered}
        made |= (
            {"label": value if isinstance(value, int | float) else str(value).strip()} if action == "relabel" else {}
        )
        with self._lock:
            review.keep_label(self._root, made)
            self._apply(position, made)
            self._fitting.cancel()
            self._fitting = self._fitter.submit(self._refit)

    def view(self) -> dict[str, Any]:
        """Return what the panel shows. Until the texts have been read, rows come at random."""
        with self._lock:
            fit, fitting = self._fit, self._fitting
            rows = [
                {
                    "position": position,
                    "row": str(self._frame.index[position]),
                    **self._inputs.shown(position),
                    "guess": None if (guess := self._guess(fit.scores, position)) is None else str(guess),
                }
                for position in self._filled(fit.queue, _QUEUED_ROWS)
            ]
            counts = {"labelled": len(self._labels), "total": len(self._frame), "classes": list(map(str, self.classes))}
        return counts | {"rows": rows, "score": fit.score and vars(fit.score), "status": self._status(fitting)}

    def __repr__(self) -> str:
        return f"<Labelling: {len(self._labels):,} of {counted(len(self._frame), 'row')} have a label>"

    def _status(self, fitting: Future[None]) -> str:
        if not self._vectors.done():
            return f"Reading the {self._inputs.noun}s. Until that is done, rows come at random."
        error = fitting.done() and not fitting.cancelled() and fitting.exception()
        return f"Rows come at random, since there is no model: {error}" if error else ""

    def _class_of(self, label: Any) -> str:
        """Return a label's key. It is a new class unless it differs from a known one only in case or space."""
        self._classes.setdefault(key := label_key(label), label)
        return key

    def _recall(self) -> None:
        """Take up the stored decisions, but for those of a line whose classes were all others."""
        offered = set(map(label_key, self._offered))
        made = [
            one
            for one in review.decisions_in(self._root)
            if not (offered and one.get("classes")) or offered & set(map(label_key, one["classes"]))
        ]
        copies = defaultdict(list)
        for position, key in enumerate(self._keys):
            copies[key.content].append(position)
        for one in made:
            if positions := copies.get(one["row"].content):  # Among equal rows, the one with its index if there is one.
                same = (position for position in positions if str(self._frame.index[position]) == one.get("index"))
                self._apply(next(same, positions[min(one["row"].copy, len(positions)) - 1]), one)

    def _apply(self, position: int, made: Mapping[str, Any]) -> None:
        self._labels.pop(position, None)
        self._skipped.discard(position)
        if made["action"] == "drop":
            self._skipped.add(position)
        elif (label := made["label"] if made["action"] == "relabel" else self._own.iloc[position]) is not None:
            self._labels[position] = self._class_of(label)

    def _drawn_pool(self) -> np.ndarray:
        """Return the positions that the model knows: a random sample in its order, then any other labelled rows."""
        order = np.argsort(pd.util.hash_array(np.array(self._texts, dtype=object)), kind="stable")
        copies = pd.Series(copy_numbers(self._texts)[order])
        is_labelled = np.isin(order, list(self._labels))
        is_new = ~copies.duplicated().to_numpy() & ~copies.isin(copies[is_labelled]).to_numpy()
        self._order = order[(is_labelled | is_new) & ~is_blank(self._frame[self._inputs.column])[order]]
        if not len(self._order):
            raise InputError(f"The column {self._inputs.column} is empty. Check --{self._inputs.noun}.")
        most = self._inputs.pool_rows
        rest = self._order[most:]
        return np.concatenate([self._order[:most], rest[np.isin(rest, list(self._labels))][:most]])

    def _encoded(self, encoders: list[str]) -> np.ndarray:
        """Return the encoders' vectors side by side. They are cached, so a restart need not wait for them."""
        texts, parts = [self._texts[position] for position in self._pool], []
        order = np.argsort(np.array(texts, dtype=object))
        for name in encoders:
            path = self._root / ".cache" / "features" / digest([name, sorted(texts)]) / "vectors.npy"
            if not path.exists():
                inputs = self._inputs.for_encoder(self._pool[order])
                np.save(saved := io.BytesIO(), open_saved(name, trust_remote_code=False).embed(inputs))
                end_servers(name)
                path.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(path, saved.getvalue())
            vectors = np.load(path)[np.argsort(order)]  # A broken image has NaN.
            parts.append(standardised(np.where(np.isnan(vectors), np.nanmean(vectors, axis=0), vectors)))
        return standardised(np.hstack(parts))

    def _known(self) -> asking.Known:
        with self._lock:
            rows = {position: row for row, position in enumerate(self._pool.tolist())}
            numbers = {key: number for number, key in enumerate(self._classes)}
            labels = {rows[position]: numbers[key] for position, key in self._labels.items() if position in rows}
            return asking.Known(labels, frozenset(rows[position] for position in self._skipped if position in rows))

    def _refit(self) -> None:
        vectors, known = self._vectors.result(), self._known()
        scores = asking.class_scores(vectors, known.labels)
        queue = self._pool[asking.next_rows(vectors, known, scores, _QUEUED_ROWS)].tolist()
        self._fit = _Fit(queue, scores, asking.score_of(vectors, known))

    def _filled(self, chosen: list[int], count: int) -> list[int]:
        """Return those of the chosen positions that are still open, and then others at random."""
        positions = chain(chosen, (position for position in map(int, self._order) if position not in chosen))
        return list(islice((one for one in positions if one not in self._labels and one not in self._skipped), count))

    def _guess(self, scores: np.ndarray | None, position: int) -> Any:
        rows = np.flatnonzero(self._pool == position)
        return self.classes[scores[rows[0]].argmax()] if scores is not None and len(rows) else None


def _inputs_and_label(table: Table, options: LabelOptions) -> tuple[Texts, str]:
    """Return what is labelled, and the column for the labels, which need not be there yet."""
    columns = list(table.frame.columns)
    known = named_as(columns, (options.label.casefold(),) if options.label else LABEL_NAMES[:7])
    label = known[0] if known else options.label or "label"
    others = [name for name in columns if name != label]
    image = find_column(table, options.image, "--image") if options.image else None
    if image := image or (None if options.text else lone_images(table, others)):
        return Photos(table, image, options.data), label
    texts = [find_column(table, options.text, "--text")] if options.text else text_columns(table, others, None)
    if len(texts) > 1 or texts == [label]:
        raise InputError(
            f"Which column of {table.name} is the text? Say so with --text. Its columns: {listing(others)}."
        )
    return Texts(table, texts[0]), label

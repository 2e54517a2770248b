"""Predict with a saved click model, or through its SavedModel alone. Looking a sign up never adds it."""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from nbtrain.core.errors import InputError
from nbtrain.core.text import figure
from nbtrain.data.reader import read_table
from nbtrain.data.sources import Source
from nbtrain.data.split import sample_positions
from nbtrain.data.values import as_lists, as_numbers, is_several
from nbtrain.engines.predictor import Predictor
from nbtrain.engines.widedeep.data.cells import TIME_FORMS, as_text, slot_values, starter
from nbtrain.engines.widedeep.data.copies import copy_units
from nbtrain.engines.widedeep.data.parts import aligned_chunks, group_signs
from nbtrain.engines.widedeep.data.schema import Schema, Slot
from nbtrain.engines.widedeep.data.signs import encode
from nbtrain.engines.widedeep.data.targets import is_labelled, target_values
from nbtrain.engines.widedeep.dense import DENSE_WEIGHTS, open_saved
from nbtrain.engines.widedeep.exchange import pool, slot_roles
from nbtrain.engines.widedeep.metrics import evaluate_outputs, headline_measures, importance
from nbtrain.engines.widedeep.saved_model.graph import write_saved_model
from nbtrain.engines.widedeep.saved_model.inputs import input_names, output_names, text_rows
from nbtrain.engines.widedeep.table import SignTable, distinct
from nbtrain.training.evaluation import Evaluation, Measure, Measures
from nbtrain.training.results import held_rows

_ROWS, _CHOICES = 2000, 20
_HINTS = {"list": "A list, as [a, b]", "duration": "As 1 days 02:00:00"}
_HINTS |= dict.fromkeys(TIME_FORMS, "A date, as 2024-01-31 14:30")
_IMPORTANCE_ROWS, _SHUFFLES = 20_000, 3


def setup(schema: Schema, rows: pd.DataFrame | None) -> dict[str, Any]:
    """Without `rows`, as in an export, each field starts at a made-up value."""
    slots = [[slot for slot in schema.slots if slot.source == name] for name in schema.inputs]
    values, choices = list(map(starter, slots)), [list[str]() for _ in slots]
    if rows is not None:
        rows = rows.iloc[sample_positions(len(rows), _ROWS, 0)].reset_index(drop=True)
        columns = slot_values(rows, schema.slots)
        oddness = sum(_oddness(slot, columns[slot.name]) for own in slots for slot in own)
        typical = int(np.argmin(oddness))
        values = [_typed(rows[name].iloc[typical], own[0]) for name, own in zip(schema.inputs, slots, strict=True)]
        choices = [_common(columns[own[0].name]) if _offers_choices(own) else [] for own in slots]
    hints = [_HINTS.get(own[0].form, "") for own in slots]
    return {"mode": "predict", "fields": schema.inputs, "values": values, "choices": choices, "hints": hints}


def _offers_choices(slots: list[Slot]) -> bool:
    return len(slots) == 1 and slots[0].kind == "category" and slots[0].form not in (*TIME_FORMS, "words")


def _oddness(slot: Slot, column: pd.Series) -> np.ndarray:
    """Rate a value from 0 for the median or the commonest value, to 1."""
    if slot.kind == "number":
        numbers = pd.Series(as_numbers(column, "Mend it"))
        below, upto = ((numbers.rank(method=way) - (way == "min")) / numbers.count() for way in ("min", "max"))
        away = pd.Series(np.maximum(below - 0.5, 0.5 - upto))
        return np.asarray(2 * away.clip(0).fillna(0.5 - numbers.isna().mean() / 2))
    texts = column.map(str)
    counts = texts.map(texts.value_counts()).fillna(0).to_numpy(float)
    return np.asarray(1 - counts / max(counts.max(), 1))


def _typed(cell: Any, slot: Slot) -> str:
    if isinstance(cell, Mapping):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if not is_several(cell):
        return as_text(cell).strip()
    items = [as_text(item) for item in cell]
    if slot.form.startswith("libfm"):
        return " ".join(items)
    is_plain = not any(re.search(r"""[,'"\s]""", item) for item in items)
    return f"[{', '.join(items)}]" if is_plain else json.dumps(items, ensure_ascii=False)


def _common(column: pd.Series) -> list[str]:
    texts = column.astype(object).explode().map(as_text).str.strip()
    return list(map(str, texts[texts != ""].value_counts().index[:_CHOICES]))


def answer(
    schema: Schema, texts: list[str], lists: list[str], predict: Callable[[Source], pd.DataFrame]
) -> dict[str, Any]:
    """`lists` are the columns whose cells were lists in training. A field holds one in square brackets."""
    row = [
        as_lists(pd.Series([text]), "")[0] if name in lists else text
        for name, text in zip(schema.inputs, texts, strict=True)
    ]
    try:
        *outputs, unseen = predict(Source("the form", frame=pd.DataFrame([row], columns=schema.inputs))).iloc[0]
    except InputError as error:  # A form has no rows, and its user is not training.
        message = re.sub(r"^(Row 0, c|C)olumn ", "", str(error))
        raise InputError(re.sub(r" Mend it.*", "", message)) from None
    said, bars = [], []
    for target, value in zip(schema.targets, map(float, outputs), strict=True):
        said.append(
            f"{value:.1%} that {target.label} is {target.labels.names[1]}"
            if target.classes
            else f"{target.label} is {figure(value)}"
        )
        bars += [[target.label if schema.targets[1:] else "probability", value]] if target.classes else []
    return {"headline": "; ".join(said), "bars": [[*bars, ["unseen values", float(unseen)]]]}


def _log_loss(score: str) -> Measure:
    return Measure(lambda tally: float(-np.nanmean(np.log(tally[score].clip(1e-7)))), is_share=False)


class WideDeepPredictor(Predictor):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._folder, self._schema = folder, Schema.load(folder)
        self._dense = open_saved(folder)
        self.table = SignTable(self._schema.embed_size, "adagrad", wides=len(self._schema.targets))
        self.table.load(folder, with_state=False)

    def answers(self, source: Source) -> pd.DataFrame:
        """`prediction` is the probability of the positive label, or the number. `unseen` is the share of the row's
        signs that are new.
        """
        results = [self._predict(chunk) for chunk in self._chunks(source, labelled=False)]
        return pd.concat(results) if results else pd.DataFrame({name: [] for name in (*self._predicted, "unseen")})

    def embed(self, source: Source) -> np.ndarray:
        """Return the deep slots' vectors, side by side."""
        width = len(self._schema.deep) * self._schema.embed_size
        vectors = [self._pooled(chunk)[1].reshape(len(chunk), width) for chunk in self._chunks(source, labelled=False)]
        return np.concatenate([np.zeros((0, width), np.float32), *vectors])

    def rows(self, source: Source) -> pd.DataFrame:
        return read_table(source, self.hints, known_columns=self._schema.inputs).frame

    @property
    def measures(self) -> Measures:
        """A slice with one label has no AUC, and so gets its log loss too."""
        schema = self._schema
        clicks = [(schema.named("logloss", one), schema.named("score", one)) for one in schema.targets if one.classes]
        return {**headline_measures(schema), **{name: _log_loss(score) for name, score in clicks}}

    @property
    def headlines(self) -> list[str]:
        return list(headline_measures(self._schema))

    def evaluation(self, source: Source) -> Evaluation:
        schema, scored, truths, groups, keys = self._schema, [], [], [], []
        for chunk in self._chunks(source, labelled=True):
            known = is_labelled(values := target_values(chunk, schema, source.name))
            scored.append(self._predict(chunk)[known])
            truths.append(values[known])
            keys.append(pd.util.hash_pandas_object(chunk[schema.inputs].astype(str), index=False)[known])
            groups += [group_signs(chunk[schema.rank_by])[known]] if schema.rank_by else []
        if not scored or (frame := pd.concat(scored)).empty:
            raise InputError(f"{source.name} has no labelled rows.")
        outputs, grouped = frame[self._predicted].to_numpy(), np.concatenate(groups) if groups else None
        result = evaluate_outputs(schema, np.concatenate(truths), outputs, grouped, frame.index)
        result.metrics["unseen_share"] = float(frame["unseen"].mean())
        result.units = copy_units(np.concatenate(keys))
        return result

    def merits(self, evaluation: Evaluation) -> np.ndarray:
        """Return the first label's `score`, since one row has no AUC."""
        assert evaluation.predictions is not None
        target = self._schema.targets[0]
        scores = evaluation.predictions[self._schema.named("score", target)].to_numpy()
        return scores if target.classes else -scores

    def importance(self, source: Source | None) -> pd.DataFrame:
        if source is None and self._held().empty:
            raise InputError("An export holds no evaluation rows. Give importance some labelled data.")
        source = source or Source("the evaluation rows", frame=self._held())
        if source.frame is not None:
            source = Source(
                source.name, frame=source.frame.iloc[sample_positions(len(source.frame), _IMPORTANCE_ROWS, 0)]
            )
        chunk = next(aligned_chunks(source, self._schema, self.hints, labelled=True, rows=_IMPORTANCE_ROWS), None)
        if chunk is None or not is_labelled(truth := target_values(chunk, self._schema, source.name)).any():
            raise InputError(f"{source.name} has no labelled rows.")
        return importance(self._schema, self._pooled(chunk)[:3], truth, self._outputs, _SHUFFLES)

    def recommend(self, *arguments: Any) -> pd.DataFrame:
        raise InputError("This model scores rows, and has no catalogue. To recommend, train with --task recommend.")

    def export(self, folder: Path, format: str = "trainable") -> None:
        """Write a SavedModel of the whole, and unless the `format` is "savedmodel" also the parts to train on from."""
        write_saved_model(self._schema, *self.table.contents(), self._dense, folder)
        self._schema.save(folder)
        if format != "savedmodel":
            shutil.copytree(self._folder / "dense", folder / "dense", dirs_exist_ok=True)
            shutil.copy2(self._folder / DENSE_WEIGHTS, folder)
            self.table.export(folder)

    def native(self) -> Any:
        return self._dense

    def playground(self) -> dict[str, Any]:
        held = Source("the evaluation rows", frame=self._held())
        return setup(self._schema, next(self._chunks(held, labelled=False), None) if len(self._held()) else None)

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": answer(self._schema, texts, self._list_columns, self.answers)}

    @cached_property
    def _list_columns(self) -> list[str]:
        plain = {slot.source for slot in self._schema.slots if slot.form in ("", "text")}
        return [
            str(name) for name, cells in self._held()[:_ROWS].items() if name in plain and any(map(is_several, cells))
        ]

    @property
    def _predicted(self) -> list[str]:
        return [self._schema.named("prediction", target) for target in self._schema.targets]

    def _held(self) -> pd.DataFrame:
        return held_rows(self._folder)

    def _chunks(self, source: Source, *, labelled: bool) -> Iterator[pd.DataFrame]:
        for chunk in aligned_chunks(source, self._schema, self.hints, labelled=labelled, also=[self._schema.rank_by]):
            self.check_cancelled()
            yield chunk

    def _pooled(self, chunk: pd.DataFrame) -> tuple[np.ndarray, ...]:
        rows = encode(chunk, self._schema)
        signs, positions = distinct(rows.signs)
        found = self.table.find(signs, add=False)
        wide, vectors = pool(
            self.table.weights(found), positions, rows.counts, *slot_roles(self._schema), self.table.wides, len(chunk)
        )
        sizes = rows.counts.sum(1, dtype=np.int64)
        unseen = np.add.reduceat(found[positions] < 0, np.cumsum(sizes) - sizes, dtype=np.int64) / sizes
        return wide, vectors, rows.numbers, unseen

    def _outputs(self, wide: np.ndarray, vectors: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        self.check_cancelled()
        sums = wide.sum(1) if self.table.wides > 1 else wide.sum((1, 2))
        return np.asarray(self._dense.serve(vectors, numbers, sums), np.float64).reshape(len(wide), self.table.wides)

    def _predict(self, chunk: pd.DataFrame) -> pd.DataFrame:
        *inputs, unseen = self._pooled(chunk)
        return pd.DataFrame(self._outputs(*inputs), chunk.index, self._predicted).assign(unseen=unseen)


class SavedModelPredictor(WideDeepPredictor):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        Predictor.__init__(self, settings)
        self._folder, self._schema = folder, Schema.load(folder)
        self._model = tf.saved_model.load(str(folder))

    def embed(self, source: Source) -> np.ndarray:
        raise InputError("The SavedModel gives no vectors. For those, export without format.")

    def importance(self, source: Source | None) -> pd.DataFrame:
        raise InputError("The SavedModel does not show its slots. For their importance, export without format.")

    def export(self, folder: Path, format: str = "") -> None:
        raise InputError("This export is the SavedModel alone, which cannot be converted. Copy its folder.")

    def native(self) -> Any:
        return self._model

    def _predict(self, chunk: pd.DataFrame) -> pd.DataFrame:
        rows = text_rows(chunk, self._schema)
        cells = {name: tf.constant([row[key] for row in rows]) for key, name in input_names(self._schema).items()}
        try:
            outputs = self._model.signatures["serving_default"](**cells)
        except tf.errors.InvalidArgumentError as error:
            said = error.message.rpartition("assertion failed: [")[2].partition("]\n")[0]
            raise InputError(f"Among the rows from {chunk.index[0]} on: {said}") from None
        names = zip((*self._predicted, "unseen"), (*output_names(self._schema), "unseen"), strict=True)
        results = {column: outputs[name].numpy() for column, name in names}
        return pd.DataFrame(results, index=chunk.index, dtype=np.float64)

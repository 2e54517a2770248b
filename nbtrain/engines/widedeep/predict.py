"""Predict with a saved click model. Looking a sign up never adds it."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.sources import ReadHints, Source
from nbtrain.engines.base import Metrics, Predictor
from nbtrain.engines.widedeep.data.cells import as_lists, starter
from nbtrain.engines.widedeep.data.parts import aligned_chunks, label_ids
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.data.signs import encode
from nbtrain.engines.widedeep.evaluation import auc_interval, click_metrics, scored_rows
from nbtrain.engines.widedeep.model.dense import DENSE_WEIGHTS, open_saved
from nbtrain.engines.widedeep.model.pooling import pool, slot_roles
from nbtrain.engines.widedeep.model.table import SignTable, distinct
from nbtrain.engines.widedeep.options import WideDeepOptions
from nbtrain.engines.widedeep.serving.graph import write_saved_model
from nbtrain.training.context import Context
from nbtrain.training.progress import Evaluation
from nbtrain.training.results import as_tested


def test(options: WideDeepOptions, context: Context) -> Metrics:
    assert options.test
    context.report.progress("Scoring the test data")
    predictor = WideDeepPredictor(context.stage_folder("train") / "models" / "model", options.read_hints)
    predictor.metric = options.metric
    return as_tested(predictor.evaluate(options.test), "auc", context.report)


class WideDeepPredictor(Predictor):
    def __init__(self, folder: Path, hints: ReadHints) -> None:
        super().__init__()
        self._folder, self._hints, self._schema = folder, hints, Schema.load(folder)
        self._dense = open_saved(folder)
        self.table = SignTable(self._schema.embed_size, "adagrad")
        self.table.load(folder, with_state=False)

    def predict(self, source: Source) -> pd.DataFrame:
        """`prediction` is the probability of the positive label, and `unseen` the share of the row's signs that are
        new.
        """
        results = [self._predict(chunk) for chunk in self._chunks(source, labelled=False)]
        return pd.concat(results) if results else pd.DataFrame({"prediction": [], "unseen": []})

    def embed(self, source: Source) -> np.ndarray:
        """The deep slots' vectors, side by side."""
        width = len(self._schema.deep) * self._schema.embed_size
        vectors = [self._pooled(chunk)[1].reshape(len(chunk), width) for chunk in self._chunks(source, labelled=False)]
        return np.concatenate([np.zeros((0, width), np.float32), *vectors])

    def evaluate(self, source: Source) -> dict[str, Any]:
        evaluation = self.evaluation(source)
        assert evaluation.predictions is not None
        return (
            evaluation.with_rows() | self.own_metrics(evaluation) | auc_interval(self._schema, evaluation.predictions)
        )

    def evaluation(self, source: Source) -> Evaluation:
        scored = [
            self._predict(chunk).assign(label=label_ids(chunk, self._schema, source.name))
            for chunk in self._chunks(source, labelled=True)
        ]
        if not scored or (frame := pd.concat(scored).query("label >= 0")).empty:
            raise InputError(f"{source.name} has no labelled rows.")
        labels, probabilities = frame["label"].to_numpy(), frame["prediction"].to_numpy()
        metrics = click_metrics(labels, probabilities) | {"unseen_share": float(frame["unseen"].mean())}
        return Evaluation(metrics, scored_rows(self._schema, labels, probabilities, frame.index))

    def export(self, folder: Path, format: str = "trainable") -> None:
        """A SavedModel of the whole, and unless the `format` is "savedmodel" also the parts to train on from."""
        write_saved_model(self._schema, *self.table.contents(), self._dense, folder)
        self._schema.save(folder)
        if format != "savedmodel":
            shutil.copytree(self._folder / "dense", folder / "dense", dirs_exist_ok=True)
            shutil.copy2(self._folder / DENSE_WEIGHTS, folder)
            self.table.export(folder)

    def native(self) -> Any:
        return self._dense

    def playground(self) -> dict[str, Any]:
        inputs = self._schema.inputs
        starters = [starter([slot for slot in self._schema.slots if slot.source == name]) for name in inputs]
        return {"mode": "predict", "fields": inputs, "values": starters}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A field in square brackets is a list."""
        as_typed = {slot.source for slot in self._schema.slots if slot.form not in ("", "text")}
        row = [
            text if name in as_typed else as_lists(pd.Series([text]), "")[0]
            for name, text in zip(self._schema.inputs, texts, strict=True)
        ]
        probability, unseen = self._predict(pd.DataFrame([row], columns=self._schema.inputs)).iloc[0]
        headline = f"{probability:.1%} that {self._schema.label} is {self._schema.labels.names[1]}"
        yield {
            "result": {
                "headline": headline,
                "bars": [[["probability", float(probability)], ["unseen values", float(unseen)]]],
            }
        }

    def _chunks(self, source: Source, *, labelled: bool) -> Iterator[pd.DataFrame]:
        for chunk in aligned_chunks(source, self._schema, self._hints, labelled=labelled):
            self.check_cancelled()
            yield chunk

    def _pooled(self, chunk: pd.DataFrame) -> tuple[np.ndarray, ...]:
        rows = encode(chunk, self._schema)
        signs, positions = distinct(rows.signs)
        found = self.table.find(signs, add=False)
        wide, vectors = pool(self.table.weights(found), positions, rows.counts, *slot_roles(self._schema), len(chunk))
        sizes = rows.counts.sum(1, dtype=np.int64)
        unseen = np.add.reduceat(found[positions] < 0, np.cumsum(sizes) - sizes, dtype=np.int64) / sizes
        return wide, vectors, rows.numbers, unseen

    def _predict(self, chunk: pd.DataFrame) -> pd.DataFrame:
        wide, vectors, numbers, unseen = self._pooled(chunk)
        probabilities = self._dense.serve(vectors, numbers, wide.sum(1)).numpy().astype(np.float64)
        return pd.DataFrame({"prediction": probabilities, "unseen": unseen}, index=chunk.index)

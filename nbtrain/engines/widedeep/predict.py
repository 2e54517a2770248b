"""Predict with a saved click model. Looking a sign up never adds it."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.data.split import sample_positions
from nbtrain.data.tables.reader import read_table
from nbtrain.engines.predictor import Predictor
from nbtrain.engines.widedeep import playground
from nbtrain.engines.widedeep.data.parts import aligned_chunks, group_signs
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.data.signs import encode
from nbtrain.engines.widedeep.data.targets import is_labelled, target_values
from nbtrain.engines.widedeep.evaluation import evaluate_outputs, headline_measures, importance
from nbtrain.engines.widedeep.model.dense import DENSE_WEIGHTS, open_saved
from nbtrain.engines.widedeep.model.pooling import pool, slot_roles
from nbtrain.engines.widedeep.model.table import SignTable, distinct
from nbtrain.engines.widedeep.serving.graph import write_saved_model
from nbtrain.training.evaluation import Evaluation, Measures
from nbtrain.training.results import held_rows

_IMPORTANCE_ROWS, _SHUFFLES = 20_000, 3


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
        """The deep slots' vectors, side by side."""
        width = len(self._schema.deep) * self._schema.embed_size
        vectors = [self._pooled(chunk)[1].reshape(len(chunk), width) for chunk in self._chunks(source, labelled=False)]
        return np.concatenate([np.zeros((0, width), np.float32), *vectors])

    def rows(self, source: Source) -> pd.DataFrame:
        return read_table(source, self.hints, known_columns=self._schema.inputs).frame

    @property
    def measures(self) -> Measures:
        return headline_measures(self._schema)

    @property
    def headlines(self) -> list[str]:
        return list(self.measures)

    def evaluation(self, source: Source) -> Evaluation:
        schema, scored, truths, groups = self._schema, [], [], []
        for chunk in self._chunks(source, labelled=True):
            known = is_labelled(values := target_values(chunk, schema, source.name))
            scored.append(self._predict(chunk)[known])
            truths.append(values[known])
            groups += [group_signs(chunk[schema.rank_by])[known]] if schema.rank_by else []
        if not scored or (frame := pd.concat(scored)).empty:
            raise InputError(f"{source.name} has no labelled rows.")
        outputs, grouped = frame[self._predicted].to_numpy(), np.concatenate(groups) if groups else None
        result = evaluate_outputs(schema, np.concatenate(truths), outputs, grouped, frame.index)
        result.metrics["unseen_share"] = float(frame["unseen"].mean())
        return result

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
        held = Source("the evaluation rows", frame=self._held())
        return playground.setup(
            self._schema, next(self._chunks(held, labelled=False), None) if len(self._held()) else None
        )

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": playground.answer(self._schema, texts, self._predict)}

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

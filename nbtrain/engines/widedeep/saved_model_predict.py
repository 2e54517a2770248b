"""Predict through the SavedModel alone, as a server would."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.predictor import Predictor
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.predict import WideDeepPredictor
from nbtrain.engines.widedeep.serving.inputs import input_names, output_names, text_rows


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

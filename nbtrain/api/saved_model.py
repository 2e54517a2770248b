"""An export, used without its run."""

from typing import Any

import numpy as np
import pandas as pd

from nbtrain.api.announcing import with_unseen_labels_told
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.serving.model_client import ServedModel


class SavedModel:
    """Its members mean what a run's do."""

    def __init__(self, name: str, hosted: ServedModel) -> None:
        self._name, self._hosted, self._engine = name, hosted, get_engine(hosted.engine)

    def predict(self, inputs: Any, **options: Any) -> pd.DataFrame:
        result: pd.DataFrame = self._hosted.call("predict", self._engine.inputs(inputs), **options)
        return result

    def evaluate(self, data: Any) -> dict[str, Any]:
        return with_unseen_labels_told(self._hosted.call("evaluate", self._engine.labelled(data)))

    def embed(self, inputs: Any) -> np.ndarray:
        vectors: np.ndarray = self._hosted.call("embed", self._engine.inputs(inputs))
        return vectors

    def load(self) -> Any:
        return self._engine.predictor(self._hosted.model, "cpu", self._hosted.settings).native()

    def playground(self) -> Any:
        from nbtrain.widgets.playground import Playground

        return Playground(self._name, lambda variant, cancelled: self._hosted, call=None)

    def __repr__(self) -> str:
        return f"<%{self._engine.name} model in {self._name}>"

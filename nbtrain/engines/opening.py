"""The predictor for a model's folder, whatever its format."""

from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from nbtrain.engines.base import Predictor
from nbtrain.engines.registry import get_engine
from nbtrain.models.exports.record import format_of


def open_predictor(engine: str, model: str, device: str, settings: Mapping[str, Any]) -> Predictor:
    if format_of(Path(model)) != "gguf":
        return get_engine(engine).predictor(model, device, settings)
    predictor: Predictor = import_module(f"nbtrain.engines.{engine}.gguf_predict").PREDICTOR(model, settings)
    return predictor

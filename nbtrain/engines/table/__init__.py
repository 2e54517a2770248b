"""The base of a user's own engine: any PyTorch model on a table. docs/own_engine.md describes these names."""

from nbtrain.core.options import Choice, Integer, Names, Number, Switch, Text, option
from nbtrain.engines.table.data import TableOptions
from nbtrain.engines.table.engine import TableEngine
from nbtrain.training.evaluation import Measure, accuracy_of, rmse_of

__all__ = [
    "Choice",
    "Integer",
    "Measure",
    "Names",
    "Number",
    "Switch",
    "TableEngine",
    "TableOptions",
    "Text",
    "accuracy_of",
    "option",
    "rmse_of",
]

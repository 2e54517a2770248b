"""The mistakes that the author of an engine makes."""

import numpy as np
import own_engine
import pandas as pd
import pytest
from in_process import InProcess

import nbtrain
from nbtrain.training.evaluation import Measure, is_lower_better, rmse_of

ROWS = pd.DataFrame({"x": np.arange(60.0), "label": ["a", "b"] * 30})


@pytest.mark.parametrize(
    ("method", "mistaken", "message"),
    [
        ("predictions", lambda self, outputs, notes: notes["typo"], r"Tabular.predictions, line \d+, raised KeyError"),
        ("losses", lambda self, outputs, targets: outputs[:, :1] - targets, r"losses must give one loss for each row"),
        ("encode", lambda *given, right=own_engine.Tabular.encode: right(*given) / 0, "NaN or infinity for the row"),
    ],
)
def test_a_mistake_is_told_with_its_method(monkeypatch, method, mistaken, message):
    monkeypatch.setattr(own_engine.Tabular, method, mistaken)
    with pytest.raises(nbtrain.InputError, match=message):
        InProcess("tabular", {"data": ROWS, "max_steps": 2}).train()


def test_a_cost_is_never_maximised():
    class Costly(own_engine.Tabular):
        name, measures = "costly", {"abs_error": Measure(len)}

    with pytest.raises(nbtrain.InputError, match="Name it loss_abs_error"):
        nbtrain.register_engine(Costly)
    assert is_lower_better("loss_abs_error") and is_lower_better("mse")


def test_rmse_passes_over_a_missing_label_and_not_a_missing_prediction():
    gap, whole = np.array([3.0, np.nan]), np.array([1.0, 1.0])
    assert rmse_of().value({"truth": gap, "prediction": whole}) == 2
    assert np.isnan(rmse_of().value({"truth": whole, "prediction": gap}))

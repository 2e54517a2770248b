import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest

from nbtrain.engines.registry import get_engine
from nbtrain.models.folders import engine_of

PROJECT = Path(__file__).parents[2]
HOSTILE = "<img src=x onerror=window.hacked=1>"
FOODS, WEATHER = ("soup", "bread", "curry", "pasta"), ("raining", "windy", "winter", "morning")


def easy(labels=("food", "weather"), rows=200):
    """Its texts repeat, and copies stay together, so 19 of 200 rows are held out."""
    random = np.random.default_rng(0)
    kinds = random.integers(2, size=rows)
    texts = [
        f"the {random.choice((FOODS, WEATHER)[kind])} was " + "quite " * random.integers(6) + "fine" for kind in kinds
    ]
    return pd.DataFrame(
        {"text": texts, "label": [labels[kind] for kind in kinds]}, index=[f"r{n}" for n in range(rows)]
    )


def new_rows(rows):
    """Rows like the easy ones, none of which those have."""
    return easy(rows=rows).assign(text=lambda frame: frame["text"].str.replace("the ", "a "))


def need(condition, reason):
    """Skip where something is absent, except in CI, which must have everything."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def last_step(run, may_have_failed=False):
    assert may_have_failed or run.status != "failed", run.logs()
    history = run.history
    return history["step"].iloc[-1] if len(history) else -1


def processes_of(run):
    def belongs(process):
        return process.info["status"] != psutil.STATUS_ZOMBIE and str(run.path) in (process.info["cmdline"] or ())

    return [process for process in psutil.process_iter(["cmdline", "status"]) if belongs(process)]


def state_of(run):
    return json.loads((run.path / "state.json").read_text())


def weights(folder):
    """Of a model that is stored as an adapter, the merged ones."""
    if (Path(folder) / "adapter").exists():
        from nbtrain.models.saving import save_model
        from nbtrain.models.tokenizers import load_tokenizer

        predictor = get_engine(engine_of(Path(folder))).predictor(str(folder), "cpu", {})
        with tempfile.TemporaryDirectory() as merged:
            save_model(predictor.native(), load_tokenizer(str(folder), False), Path(merged))
            return weights(merged)
    from safetensors.torch import load_file

    # NumPy has no bfloat16.
    stored = (item for path in sorted(Path(folder).glob("*.safetensors")) for item in load_file(path).items())
    return {name: (one.float() if "bfloat" in str(one.dtype) else one).numpy() for name, one in stored}


def _differences(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    return np.concatenate([abs(first[name].astype(float) - second[name]).ravel() for name in first])


def largest_difference(first, second):
    return _differences(first, second).max()


def usual_difference(first, second):
    """Not the last hundredth: Adam makes whole steps of gradients that are only rounding, such as a key bias has."""
    return np.quantile(_differences(first, second), 0.99)


def without_dropout(model, target):
    shutil.copytree(model, target)
    config = json.loads((Path(target) / "config.json").read_text())
    config |= {name: 0.0 for name, value in config.items() if "drop" in name and value}
    (Path(target) / "config.json").write_text(json.dumps(config))
    return str(Path(target).absolute())


def paths_in_use(run):
    """Return the fast paths of one of `short_runs`."""
    return json.loads((Path(run.trained).parents[1] / "resolved.json").read_text())["compile"]

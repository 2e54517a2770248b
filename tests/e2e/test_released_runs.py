"""What the released commit stored still opens, is found by its line, and resumes to the same weights."""

from pathlib import Path

import pandas as pd
import pytest
import released

import nbtrain


def same(values):
    return pytest.approx(values, rel=1e-4) if isinstance(values[0], float) else values


@pytest.mark.parametrize("name", released.CASES)
def test_a_released_run_opens_and_resumes(name, workspace, monkeypatch):
    answers = released.unpack(workspace)[name]
    engine, options, _, model, example = released.CASES[name]
    (finished,), (stopped,) = (list(Path(kind, name).absolute().glob("*-*")) for kind in ("done", "stopped"))

    monkeypatch.setenv("NBTRAIN_DIR", f"done/{name}")
    run = getattr(nbtrain, engine)(**options)
    assert (run.path, run.status) == (finished, "done")
    assert run.metrics == answers["metrics"]
    assert len(run.history) > 3
    assert run.predict(example)["prediction"].tolist() == same(answers["prediction"])
    export = Path("exports", name)
    exported = nbtrain.open_model(export / "actor" if engine == "rlhf" else export)
    assert exported.predict(example)["prediction"].tolist() == same(answers["prediction"])

    monkeypatch.setenv("NBTRAIN_DIR", f"stopped/{name}")
    resumed = getattr(nbtrain, engine)(**options).wait()
    assert (resumed.path, resumed.status) == (stopped, "done")
    if engine == "widedeep":
        pd.testing.assert_frame_equal(resumed.predict(example), run.predict(example), atol=1e-4)
    else:
        released.assert_same_weights(name, stopped / "stages" / model, finished / "stages" / model)

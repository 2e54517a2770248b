"""What every engine gets from the shared parts. The one of examples/own_engine.py must pass as the five do."""

from functools import partial

import numpy as np
import own_engine  # noqa: F401 - It registers itself.
import pandas as pd
import pytest
from in_process import train_here
from inputs import PHRASES, SCENES, quick_caption, xor

import nbtrain
from nbtrain.data import samples
from nbtrain.engines.nmt_compress.options import SIZES, ModelSize
from nbtrain.kernels_support.store.event_log import read_events

ENGINES = ["finetune", "rlhf", "caption", "widedeep", "recommend", "nmt_compress", "tabular"]
pytestmark = pytest.mark.usefixtures("in_this_process")


def rows_seen(truth, prediction):
    return len(truth)


@pytest.fixture
def case(request, monkeypatch, bert, gpt2, resnet):
    """An engine's function, its options, its headline and some labelled rows that it does not train on."""
    monkeypatch.setitem(SIZES, "tiny", ModelSize(1, 32, 4, 64, 250, 3e-2))
    reviews, pairs, clicks = samples.make("reviews"), samples.make("preferences"), xor(330)
    viewings = samples.make("viewings")[:3000].drop_duplicates(["user_id", "film_id"])
    short = {"max_steps": 8, "eval_every": 4, "batch_size": 8}
    translating = {"compress": "none", "num_beams": 1, "size": "tiny", "eval": 0.05}
    options, headline, others = {
        "finetune": ({"data": reviews[:100], "model": bert}, "accuracy", reviews[100:112]),
        "rlhf": ({"data": pairs[:60], "model": gpt2, "stages": "sft"}, "sft_perplexity", pairs[60:66]),
        "caption": (quick_caption(resnet), "cider", SCENES[60:66]),
        "widedeep": ({"data": clicks[:300], "hidden_size": "8"}, "auc", clicks[300:]),
        "recommend": ({"data": viewings[30:], "task": "recommend"}, "ndcg", viewings[:30]),
        "nmt_compress": ({"data": PHRASES[:120], **translating}, "bleu", PHRASES[120:126]),
        "tabular": ({"data": clicks[:300], "features": "a_id,b,price"}, "accuracy", clicks[300:]),
    }[request.param]
    engine = "widedeep" if request.param == "recommend" else request.param
    exact = {} if engine == "widedeep" else {"precision": "fp32"}
    return getattr(nbtrain, engine), options | short | exact, headline, others


def verdicts(run):
    return [event for event in read_events(run.path / "events.jsonl") if event["kind"] == "verdict"]


@pytest.mark.parametrize("case", ENGINES, indirect=True)
def test_a_run_is_judged_tested_resumed_and_handed_over(case, monkeypatch):
    start, options, headline, others = case
    run = start(**options, test=others, metric=rows_seen)
    metrics, (trained, *tested) = run.metrics, verdicts(run)
    for name in (headline, f"test_{headline}"):
        assert metrics[f"{name}_low"] <= metrics[name] <= metrics[f"{name}_high"]
    assert run.verdict.outcome in ("better", "unclear", "worse") and len(run.baselines)
    assert "95% interval" in trained["text"] and "; " in trained["text"]
    assert metrics["test_rows"] == metrics["test_rows_seen"] == len(others)
    assert [one["text"][:5] for one in tested] == ["Test "]
    assert metrics["rows_seen"] == len(run.predictions) == metrics["eval_rows"]
    assert start(**options, test=others, metric=rows_seen).path == run.path

    scored = run.evaluate(others)
    assert scored[headline.removeprefix("sft_")] == pytest.approx(metrics[f"test_{headline}"])
    given = others.assign(note=[f"n{number}" for number in range(len(others))])
    decoding = {"do_sample": False, "max_new_tokens": 4} if start is nbtrain.rlhf else {}
    answers = run.predict(given, keep="note", **decoding)
    assert answers.index.equals(others.index) and answers["note"].tolist() == given["note"].tolist()

    exported = nbtrain.open_model(run.export("out", check=False)).predict(given, keep=["note"], **decoding)
    pd.testing.assert_frame_equal(exported, answers, atol=1e-5)

    monkeypatch.setattr("nbtrain.kernels_support.execution.launch._start", partial(train_here, stop_after=3))
    broken = start(**options, metric=rows_seen, fresh=True)
    assert broken.status == "stopped" and len(broken.predict(given, **decoding)) == len(others)
    assert broken.resume().wait().status == "done"
    losses = [one.history.filter(regex="^train_(log)?loss$").dropna().to_numpy() for one in (run, broken)]
    assert len(losses[0]) == 8 and np.array_equal(*losses)
    assert broken.metrics[headline] == metrics[headline]

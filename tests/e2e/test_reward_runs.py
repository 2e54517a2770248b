"""GRPO and KTO as real processes, with what a run offers afterwards."""

import pandas as pd
import pytest
import transformers
from helpers import usual_difference
from in_process import InProcess, finished_run, serve_here

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples

SUMS = samples.make("sums")[:40]


@pytest.mark.wide
def test_grpo_on_two_ranks_and_a_quantised_base_with_two_rewards(llama, monkeypatch):
    serve_here(monkeypatch)

    def brevity(replies, answer):
        return [-abs(len(reply) - truth % 7) for reply, truth in zip(replies, answer, strict=True)]

    given = {"model": llama, "reward": ["number:answer", brevity], "reward_weights": [1, 0.2], "quantize": "4bit"}
    given |= {"eval": SUMS[32:], "test": SUMS[32:], "max_new_tokens": 4, "max_steps": 4, "eval_every": 4, "lr": 2e-2}
    run = nbtrain.rlhf(SUMS[:32], procs=2, batch_size=2, **given)
    alone = InProcess("rlhf", {"data": SUMS[:32], "batch_size": 4, **given}).train()
    history = run.wait().history.set_index("step")
    for name in ("train_reward_brevity", "grad_norm"):
        assert history[name].dropna().to_dict() == pytest.approx(alone.curve(name), rel=1e-3)
    assert run.options["reward"] == ["number:answer", "brevity"]
    assert nbtrain.rlhf(SUMS[:32], procs=2, batch_size=2, **given).path == run.path

    after, before = (run.evaluate(SUMS[32:], variant=variant) for variant in (None, "base"))
    assert after["reward"] == run.metrics["reward_after"] == run.metrics["test_reward"]
    assert before["reward"] == run.metrics["reward_before"] != after["reward"]
    assert run.predict(SUMS[32:], max_new_tokens=4)["prediction"].equals(run.predictions["prediction"])
    assert run.predictions["answer"].equals(SUMS["answer"][32:])
    with pytest.raises(InputError, match="reads the column 'answer'"):
        run.evaluate(SUMS[["question"]])

    chat = run.playground()
    mark = {"action": "mark", "id": "a", "turns": ["Why?"], "replies": ["No.", "So."], "verdict": "second"}
    chat._on_message(None, mark, None)
    assert nbtrain.open_run(run.path).playground().preferences.to_numpy().tolist() == [["Why?", "So.", "No."]]
    assert chat._models["variants"] == ["actor", "base"]


def test_kto_on_two_ranks_equals_one(gpt2):
    pairs = samples.make("preferences")[:24]
    given = {"data": pairs, "model": gpt2, "stages": "kto", "max_steps": 5, "eval_every": 5, "lr": 1e-2, "seed": 1}
    run = nbtrain.rlhf(**given, procs=2, batch_size=4)
    alone = InProcess("rlhf", given | {"batch_size": 8}).train()
    assert usual_difference(run.wait().path / "stages/kto/models/actor", alone.model("kto", "actor")) < 1e-4
    assert max(alone.curve("train_kl").values()) > 0


def test_sft_predictions_have_replies_and_base_is_prompted_alike(gpt2, monkeypatch):
    serve_here(monkeypatch)
    data = pd.DataFrame({"prompt": SUMS["question"], "response": "Ask the owl."})
    run = finished_run("runs", "rlhf", data, model=gpt2, max_steps=30, eval_every=30, lr=1e-2)
    assert run.predictions["prediction"].tolist() == run.predictions["truth"].tolist()
    plain = transformers.pipeline("text-generation", gpt2)(
        "\n\nHuman: Why?\n\nAssistant:", do_sample=False, max_new_tokens=5, return_full_text=False
    )
    assert run.generate("Why?", variant="base", max_new_tokens=5) == plain[0]["generated_text"].strip()

"""What a person marks in a chat is all trained on or evaluated, however the chat went."""

import pandas as pd
import pytest
from in_process import InProcess

import nbtrain
from nbtrain.data import samples
from nbtrain.models.chat import alternating
from nbtrain.training.context import Stopped


def chat(turns, opening="Hello", words=1):
    said = [text for n in range(turns) for text in (f"{opening} {n}" + " and so on" * words, f"Yes {n}.")]
    rows = [[alternating(said[: 2 * n + 1]), said[2 * n + 1], "No."] for n in range(turns)]
    return pd.DataFrame(rows, columns=["prompt", "chosen", "rejected"])


@pytest.mark.parametrize("marks", [chat(20), chat(2), pd.concat([chat(9), chat(8, "Hi"), chat(3, "So")])], ids=len)
@pytest.mark.parametrize("seed", range(3))
def test_every_mark_of_a_few_conversations_is_used(marks, seed):
    report = nbtrain.rlhf(marks, stages="dpo", seed=seed, check=True)
    assert report.eval_rows == max(len(marks) // 10, 1) and report.train_rows == len(marks) - report.eval_rows


def test_rows_that_an_evaluation_prompt_rules_out_are_counted_as_dropped():
    report = nbtrain.rlhf(chat(6), stages="dpo", eval=chat(6)[4:5], check=True)
    assert report.tables["Rows"]["dropped"].tolist() == [2, 0] and report.train_rows == 4


def test_a_chat_that_outgrows_the_length_loses_its_oldest_turns_and_no_mark(llama):
    options = {"data": chat(20, words=6), "model": llama, "stages": "dpo", "max_length": 128, "max_steps": 1}
    done = InProcess("rlhf", options).train()
    assert (done.metrics["train_rows"], done.metrics["eval_rows"]) == (18, 2) and "oldest turns" in done.said("note")


@pytest.mark.parametrize("stages", ["sft,dpo", "kto", "rm,ppo", "rm,grpo"])
def test_with_eval_0_every_row_is_trained_on_and_nothing_is_scored(stages, llama):
    options = {"data": samples.make("preferences")[:12], "model": llama, "stages": stages, "eval": 0, "lr": 3e-3}
    options |= {"max_steps": 4, "eval_every": 2} | ({"max_new_tokens": 3} if "rm" in stages else {})
    done = InProcess("rlhf", options).train()
    assert done.metrics["train_rows"] == (24 if stages == "kto" else 12) and done.metrics["eval_rows"] == 0
    assert {name for name in done.metrics if not name.endswith("_rows")} == {"forgetting"} and not done.said("verdict")
    watched = done.curve("train_sample_loss", stages.partition(",")[0])
    assert watched[4] < watched[0]


def test_kto_drops_long_replies_of_both_kinds(llama):
    replies = [("Yes.", True), ("No.", False), ("Yes " * 99, True), ("No " * 99, False)] * 10
    data = pd.DataFrame(
        [(f"Why {n}?", *reply) for n, reply in enumerate(replies)], columns=["prompt", "completion", "label"]
    )
    options = {"data": data, "model": llama, "stages": "kto", "max_length": 64, "max_steps": 1, "eval": data[:2][::-1]}
    assert "KTO has 9 good and 9 bad replies" in InProcess("rlhf", options).train().said("note")


def test_a_stopped_stage_goes_on_with_the_rows_that_it_stored(llama):
    options = {"data": chat(20), "model": llama, "stages": "dpo", "max_steps": 4}
    run = InProcess("rlhf", options)
    with pytest.raises(Stopped):
        run.train(stop_at=1)
    done = run.train(eval=0.5)  # Any other split of the same data would do.
    assert done.metrics["eval_rows"] == 2 and "keeps those that it began with" in done.said("note")

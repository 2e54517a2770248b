"""The chat's marks on disk, and its offer of two replies."""

from pathlib import Path

import pytest
import transformers

from nbtrain import InputError
from nbtrain.kernels_support.store.marks import Marks
from nbtrain.models.generation import Generator


def mark(number, verdict, turns=("Why?",)):
    return {"id": f"m{number}", "turns": list(turns), "replies": [f"a{number}", f"b{number}"], "verdict": verdict}


def test_marks_outlive_their_panel_and_give_pairs_and_ratings():
    first = Marks(Path("marks.jsonl"))
    for number, verdict in [(1, "first"), (10, "second"), (2, "tie"), (3, "both bad")]:
        first.add(mark(number, verdict))
    first.add(mark(4, "first", ["Why?", "So.", "真的\u2028?"]))
    first.remove("m1")
    later = Marks(Path("marks.jsonl"))
    assert later.table()["verdict"].tolist() == ["second", "tie", "both bad", "first"]
    pairs, ratings = later.preferences(), later.ratings()
    assert pairs[["chosen", "rejected"]].to_numpy().tolist() == [["b10", "a10"], ["a4", "b4"]]
    assert pairs["prompt"][1][2] == {"role": "user", "content": "真的\u2028?"}
    assert ratings[ratings["label"]]["completion"].tolist() == ["b10", "a4"]
    assert ratings[~ratings["label"]]["completion"].tolist() == ["a10", "a3", "b3", "b4"]


def test_a_damaged_line_is_named_and_kept_and_a_failed_write_is_told():
    marks = Marks(Path("marks.jsonl"))
    marks.path.write_text('{"turns": ["cut')
    marks.add(mark(1, "tie"))
    with pytest.raises(InputError, match="Line 1 of marks"):
        marks.table()
    assert len(marks) == 2
    with pytest.raises(InputError, match="was not saved"):
        Marks(marks.path / "inside a file").add(mark(1, "tie"))


def test_two_replies_are_sampled_until_they_differ_or_said_not_to(gpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2, pad_token="<|endoftext|>")
    generator = Generator(transformers.AutoModelForCausalLM.from_pretrained(gpt2), tokenizer)

    def updates(**settings):
        decoding = {"do_sample": True, "num_return_sequences": 2, "max_new_tokens": 1, **settings}
        return list(generator.stream_replies([5], decoding, str))

    offers = [updates(top_k=2, seed=100 * seed) for seed in range(6)]
    assert all(len(set(offer[-1]["replies"])) == 2 and "alike" not in offer[-1] for offer in offers)
    assert any("again" in update for offer in offers for update in offer)
    assert updates(top_k=1, seed=0)[-1]["alike"] == 16

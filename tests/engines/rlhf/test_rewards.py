"""What rewards are given, what they may return, and what --check says of them. No model is needed."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nbtrain
from nbtrain import InputError
from nbtrain.core.flags import Word, parse_flags
from nbtrain.core.options import convert_given, declared
from nbtrain.data.findings import Findings
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.answers import answer_in, is_same
from nbtrain.engines.rlhf.engine import ENGINE
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.rewards import TITLE, Replies, WeightedRewards

SUMS = pd.DataFrame({"question": [f"{n} + 1?" for n in range(30)], "answer": [f"So #### {n + 1}" for n in range(30)]})
CHATS = SUMS.assign(question=[[{"role": "user", "content": text}] for text in SUMS["question"]])


def options_of(data, **given):
    return RlhfOptions(**convert_given(declared(RlhfOptions), {"data": data, **given}))


def checked(data, thorough=False, **given):
    return ENGINE.check(options_of(data, **given), thorough=thorough)


def scores(data, texts, **given):
    options = options_of(data, **given)
    records = splits.read(options.data, options, Findings())[: len(texts)]
    replies = Replies(records, texts, [[7]] * len(texts), 3, 9)
    return WeightedRewards(options.rewards, options.reward_weights, None)(replies)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It is 3, then 1,234.50.", 1234.5),
        ("#### -7", -7),
        ("from 3-5", 5),
        ("a loss of -$20", -20),
        ("答案是-3。", -3),
        ("they are 1,2,3", 3),
        ("about .5", 0.5),
        ("well...5", 5),
        (r"\boxed{2e3}", 2000),
        (12.0, 12),
        ("none", None),
        ("4 hours 30 minutes", None),
        ("3,5", None),
    ],
)
def test_the_last_number(text, number):
    assert answer_in(text) == number


@pytest.mark.parametrize(
    ("key", "right", "wrong"),
    [
        ("11{,}000", ["11000", r"It is 11\,000 in all", r"$11,\!000$"], ["0", "12{,}000"]),
        ("2^{10}", ["1024", "So it is 2^{10}.", r"We get $2^{10}$ ways", r"\boxed{4^5}"], ["10", "3^{10}"]),
        (r"3\sqrt{2}", [r"That is \sqrt{18}", r"\(3\sqrt{2}\)"], ["2", r"5\sqrt{2}"]),
        (r"9 \text{ cm}^2", ["9", r"The area is \boxed{9} cm^2", "The area is 9 cm^2.", "9 cm"], ["2"]),
        (r"So \boxed{\frac{3}{4}} of the 12 cups", ["0.75", "about 3/4 of it", r"x = \dfrac{6}{8}"], ["4", "12"]),
        ("\u20137", ["-7", "It fell to \u22127 degrees"], ["7"]),
        ("1 1/2", ["1.5", "It takes 1 1/2 hours"], ["2", "1/2"]),
        ("3 + 4 = 7 apples\n#### 1,200", ["She pays $1,200.", r"\$1200", "#### 1200"], ["7"]),
        (r"90^\circ", ["90", "It is 90 degrees"], ["9"]),
        (r"2\pi", [r"\boxed{\pi + \pi}"], ["2", r"\boxed{9^{9^{9^9}}}"]),
        ("18", ["3 * 6 = 18", "It costs $5 and $18", "18%"], ["", "18 or 19", "1/18"]),
        ("18", ["**18**", "18 €", "A: 18", "So it is `18`.", "Step 2 - 18 eggs", "In 2019, 18 came"], ["2x+18"]),
        ("60 km/h", ["60", "The speed is 60 km/h.", "60 m/s"], ["6"]),
        ("25 °C", ["25", "25°", "It is 25°C now"], ["2"]),
        ("12 cm2", ["12", "The area is 12 cm2.", "12 m²"], ["2"]),
        ("3 \u00d7 10^8", ["300000000", r"The speed is 3 \times 10^8.", "3e8"], ["10^8", "8"]),
        ("2.5 million", ["2,500,000", "The answer is 2 500 000.", "$2.5M", "about 2.5 million people"], ["2.5"]),
        ("$1.2k", ["1200"], ["1.2"]),
        ("x=2, y=3", ["x = 2, y = 3", "The point is (2, 3).", "So x = 2 and y = 3."], ["x=7, y=3", "3", "(3, 2)"]),
        ("x = 2 or x = 3", ["x = 3 or x = 2", r"\boxed{2, 3}"], ["3"]),
        ("1½", ["1.5", "The answer is 3 / 2.", "It is 1½ cups"], ["1", "2", "½"]),
        ("2²", ["4"], ["2"]),
        (r"\sqrt{2}", ["The answer is sqrt(2)."], ["2"]),
        ("2x+1", ["The answer is 2x + 1.", "1 + 2x"], ["1"]),
        (0.1 + 0.2, ["0.3"], ["0.31"]),
    ],
)
def test_a_key_and_a_reply_are_compared_as_mathematics(key, right, wrong):
    assert [text for text in (*right, *wrong) if is_same(answer_in(key), answer_in(text))] == right


def test_keys_that_cannot_be_read_are_counted_and_left_out_and_the_check_shows_the_others():
    keys = ["11{,}000", "2:30", "Monday", "2^{10}", *map(str, range(26))]
    _, findings = checked(SUMS.assign(answer=keys), reward="number:answer")
    assert findings.tables["Rows"][["dropped", "kept"]].to_numpy().tolist() == [[2, 28]]
    assert "2 rows with no key that number:answer can read (index 1, 2)" in " ".join(findings.notes)
    assert findings.tables["The keys that number:answer takes"]["key"][:2].tolist() == ["11000", "2**10"]


def test_checks_compare_with_the_column_as_it_was_written():
    Path("codes.csv").write_text('prompt,Code,price\na,007,"1,200.50"\nb,12,3\nc,,4\n')
    found = scores(
        "codes.csv", [" 007", "12 or 3.0", "x"], reward=["exact:code", "number:price"], reward_weights="1,-2"
    )
    np.testing.assert_equal(found["reward_exact_code"].to_numpy(), [1, 0, np.nan])
    assert found["reward"].tolist() == [1, -2, 0]
    assert scores("codes.csv", ["1200.5"], reward="number:price")["reward"].tolist() == [1]
    nested = pd.DataFrame({"prompt": ["a", "b"], "meta": [{"right": ["x", "y"]}] * 2})
    assert scores(nested, ["y", "z"], reward="exact:meta.right")["reward"].tolist() == [1, 0]


@pytest.mark.parametrize("data", [SUMS, CHATS])
def test_a_function_written_for_trl_gets_what_trl_passes(data):
    got = {}

    def reward(prompts, completions, answer, **kwargs):
        got.update(prompts=prompts, completions=completions, answer=answer, **kwargs)
        return [None, True]

    np.testing.assert_equal(scores(data, ["a", "b"], reward=reward)["reward"].to_numpy(), [np.nan, 1])
    assert got["prompts"] == got["question"] == data["question"][:2].tolist()
    assert got["completions"][1] == ("b" if data is SUMS else [{"role": "assistant", "content": "b"}])
    assert (got["answer"][1], got["completion_ids"], got["trainer_state"].global_step) == ("So #### 2", [[7], [7]], 3)


async def awaited(completions, **kwargs):
    return [len(completions[0][0]["content"]) + len(kwargs["answer"][0])]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda replies: [len(replies[0])], 2),
        (lambda answer, replies: [len(answer[0]) * len(replies[0])], 18),
        (lambda replies, prompts: [len(replies[0]) - len(prompts[0])], -4),
        (partial(lambda replies, scale: [scale * len(replies[0])], scale=5), 10),
        (awaited, 11),
        # As before arguments had names: two lists of texts, even where a name is a column's.
        (lambda question, answer: [len(question[0]) - len(answer[0])], 4),
        (lambda prompts, completions: [len(prompts[0]) - len(completions[0])], 4),
        (lambda asked, replies: [len(asked[0]) - len(replies[0])], 4),
        (lambda asked, replies, scale=2: [scale * len(asked[0])], 12),
        (lambda *both, **more: [len(both) + len(more)], 2),
        (partial(lambda replies, answer: [answer], answer=7), 7),
        (lambda *both: [len(both[0][0]) - len(both[1][0])], 4),
        (lambda question, said, **rest: [len(question[0]) - len(said[0]) + len(rest["answer"][0])], 13),
    ],
)
def test_arguments_are_matched_by_name_or_else_by_place(function, expected):
    assert scores(CHATS, ["ab"], reward=function)["reward"].tolist() == [expected]


def test_a_column_that_a_reward_reads_is_no_target_unless_sft_is_asked_for():
    for reward in ("number:answer", lambda replies, answer: [0], lambda completions, **row: [len(row["answer"])]):
        options, findings = checked(SUMS, reward=reward)
        assert (options.stages, findings.unused) == (["grpo"], [])
        assert "--chosen" not in " ".join(findings.notes)
    assert "--chosen answer" in " ".join(checked(SUMS, reward="number:answer", stages="sft,grpo")[1].notes)
    assert checked(SUMS, reward=lambda prompts, replies: [0])[0].stages == ["sft", "ppo"]
    assert checked(SUMS.assign(label=0, level=1), reward="exact:label")[1].unused == ["level"]


def test_answers_that_look_like_an_annotators_verdicts_drop_no_row():
    findings = checked(SUMS.assign(answer=["accept", "reject"] * 15), reward="exact:answer")[1]
    assert findings.train_rows + findings.eval_rows == 30


def test_the_flag_repeats():
    words = [
        Word(word) for word in ["--reward", "number:answer", "--reward", "owner/judge", "--reward-weights", "1,0.2"]
    ]
    options = options_of(SUMS, **parse_flags(words, declared(RlhfOptions), positional="data"))
    assert (options.reward, options.reward_weights) == (["number:answer", "owner/judge"], [1, 0.2])
    assert (
        options_of(SUMS, **parse_flags(words[:2], declared(RlhfOptions), positional="data")).reward == "number:answer"
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"reward": "number:anser"}, "reads the column 'anser'.*Did you mean answer"),
        ({"reward": lambda replies, anser: [0]}, "reads the column 'anser'.*Did you mean answer"),
        ({"reward": "numbers:answer"}, "Did you mean number"),
        ({"reward": "number:"}, "needs a column"),
        ({"reward": "number:topic"}, "finds no number in topic"),
        ({"reward": lambda texts: [0]}, r"called as f\(prompts, replies\).*takes \(texts\)"),
        ({"reward": "number:answer", "reward_weights": "1,2"}, "one weight for each"),
        ({"reward": "number:answer", "stages": "ppo", "generations": 4}, "is for the grpo stage"),
        ({"reward": "number:answer", "stages": "grpo", "deepspeed": 3}, "GRPO does not run under ZeRO-3"),
        ({"stages": "grpo"}, "GRPO takes its reward"),
        ({"stages": "dpo,kto"}, "takes some of"),
        ({"stages": "kto"}, "marked as good or bad"),
    ],
)
def test_mistakes_are_explained(given, message):
    with pytest.raises(InputError, match=message):
        checked(SUMS.assign(topic="sums"), **given)


def test_check_tries_the_rewards_on_two_rows(gpt2):
    def brevity(replies, answer):
        return [len(truth) - len(reply) for reply, truth in zip(replies, answer, strict=True)]

    data = SUMS.assign(answer=["42"] * 20 + ["?"] * 10)
    findings = nbtrain.rlhf(data, model=gpt2, reward=["number:answer", brevity], check=True)
    assert findings.tables[TITLE][["number:answer", "brevity"]].to_numpy().tolist() == [[1, -15], [0, -12]]
    assert "with no key" in findings.warnings[0]
    with pytest.raises(InputError, match=r"raised ValueError.*any text"):
        checked(SUMS, True, reward=lambda replies: [int(reply) for reply in replies])
    with pytest.raises(InputError, match="a finite number for each reply"):
        scores(SUMS, ["a"], reward=lambda replies: [math.inf])


def test_what_a_reward_would_misread_is_a_warning():
    def warnings(data, reward):
        return " ".join(checked(data, reward=reward)[1].warnings)

    assert "answer the model's replies" in warnings(SUMS, lambda solution_str, answer: [0] * len(answer))
    assert not warnings(SUMS, lambda replies, answer: [0] * len(answer)) + warnings(SUMS, "number:answer")


@pytest.mark.parametrize(
    "marks", [(1, -1, 0), ("up", "down", None), ("👍", "👎", ""), ("thumbsUp", "thumbsDown", "neutral")]
)
def test_thumbs_as_products_export_them(marks):
    options = options_of(SUMS.assign(vote=list(marks) * 10), label="vote", stages="kto")
    records = splits.read(options.data, options, Findings(), thorough=True)
    assert [[is_good for _, is_good in record.rated] for record in records] == [[True], [False], []] * 10

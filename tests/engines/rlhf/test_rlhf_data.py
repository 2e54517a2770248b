import json
from pathlib import Path

import pandas as pd
import pytest
import transformers

import nbtrain
from nbtrain import InputError
from nbtrain.core.options import convert_given, declared
from nbtrain.data.findings import Findings
from nbtrain.data.sources import to_source
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.kernels_support.store import functions

TURNS = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Why?"},
]
SO_FAR = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?"
SHARED = [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in TURNS]


def options_of(data, **given):
    return RlhfOptions(**convert_given(declared(RlhfOptions), {"data": data, **given}))


def read(rows, **given):
    options, findings = options_of(rows, **given), Findings()
    return splits.read(options.data, options, findings), findings


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("row", "given"),
    [
        ({"prompt": SO_FAR + "\n\nAssistant:", "response": "unused", "chosen": " Good", "rejected": " Bad"}, {}),
        ({"prompt": SO_FAR.strip(), "chosen": "Good", "rejected": "Bad"}, {}),
        ({"prompt": "User: Hi\nAssistant: Hello\nUser: Why?\nAssistant: ", "chosen": "Good", "rejected": "Bad"}, {}),
        ({"chosen": SO_FAR + "\n\nAssistant: Good", "rejected": SO_FAR + "\n\nAssistant: Bad"}, {}),
        ({"prompt": "Hi", "chosen": [*TURNS, assistant("Good")], "rejected": [*TURNS, assistant("Bad")]}, {}),
        ({"prompt": TURNS, "chosen": [assistant("Good")], "rejected": [assistant("Bad")]}, {}),
        (
            {
                "conversations": SHARED,
                "chosen": {"from": "gpt", "value": "Good"},
                "rejected": {"from": "gpt", "value": "Bad"},
            },
            {},
        ),
        ({"instruction": "Why?", "input": "", "output": ["Good", "Bad"], "history": [["Hi", "Hello"]]}, {}),
        ({"q": str(TURNS), "a": "Good", "b": "Bad"}, {"prompt": "q", "chosen": "a", "rejected": "b"}),
        (
            {"prompt": "\n\n問: Hi\n\n答: Hello\n\n問: Why?\n\n答:", "chosen": "Good", "rejected": "Bad"},
            {"human_text": r"\n\n問:", "assistant_text": r"\n\n答:"},
        ),
    ],
)
def test_every_shape_gives_the_same_record(row, given):
    [record], _ = read([row], **given)
    assert (record.prompt, record.reply, record.pairs) == (TURNS, "Good", [("Good", "Bad")])


def test_conversations_rankings_and_bare_prompts():
    good, bad = read([{"messages": [*TURNS, assistant("Good")], "label": label} for label in (True, False)])[0]
    assert (good.prompt, good.reply, bad.prompt, bad.reply) == (TURNS, "Good", TURNS, None)
    [ranked], _ = read([{"instruction": "Add", "input": "1 2", "output": ["a", "b", "c"]}])
    assert (ranked.question, ranked.pairs) == ("Add\n1 2", [("a", "b"), ("a", "c"), ("b", "c")])
    [bare], _ = read(["The film was"])
    assert (bare.question, bare.is_bare, bare.reply) == ("The film was", True, None)


def test_dropped_rows_are_counted_by_reason():
    rows = [("Good", "Bad"), ("Same", "Same"), ("", "Bad"), ("Good", None)]
    _, findings = read([{"prompt": "Why?", "chosen": chosen, "rejected": rejected} for chosen, rejected in rows])
    assert "1 row whose replies are identical (index 1)" in repr(findings)
    assert "2 rows with an empty reply (index 2, 3)" in repr(findings)


PAIRS = pd.DataFrame(
    {
        "prompt": [f"Question {n // 2}?" for n in range(220)],
        "chosen": [f"Good {n}" for n in range(220)],
        "rejected": "Bad",
    }
)


@pytest.mark.parametrize(("stages", "sizes"), [("sft,rm,ppo", [39, 79, 80]), ("sft,dpo", [39, 159]), ("rm", [198])])
def test_the_split_is_reproducible_and_keeps_evaluation_prompts_out(stages, sizes):
    def split():
        options = options_of(PAIRS, stages=stages)
        return splits.split(options, splits.read(options.data, options, Findings()), Findings())

    parts = split()
    assert parts == split()
    assert [len(part) for part in parts.train.values()] == sizes
    trained = [record for part in parts.train.values() for record in part]
    assert len({record.index for record in trained}) == 198
    assert not {record.question for record in trained} & {
        record.question for part in parts.held.values() for record in part
    }


def test_replaced_and_separate_data_are_kept_apart_too():
    report = nbtrain.rlhf(PAIRS[100:], eval=PAIRS[:10], sft_data=PAIRS[:50], check=True)
    assert report.tables["Stages"]["train"].tolist() == [40, 48, 48]


@pytest.mark.parametrize(
    ("data", "given", "message"),
    [
        (PAIRS, {"stages": "sft,dpo,ppo"}, "in place of the last two"),
        (PAIRS, {"stages": "sft,ppo"}, "exactly one"),
        (PAIRS, {"stages": "sft", "ppo_lr": 1e-5}, "--ppo-lr is for the ppo stage"),
        (PAIRS, {"deepspeed": 3}, "does not run under ZeRO-3"),
        (PAIRS, {"data_split": "1,0,1"}, "no data"),
        (PAIRS[["prompt", "chosen"]], {"stages": "sft,rm"}, "rm stage needs pairs"),
        (PAIRS[["prompt"]], {}, "needs --reward"),
        (PAIRS.set_axis(list("abc"), axis=1), {}, "--prompt, --chosen and --rejected"),
    ],
)
def test_mistakes(data, given, message):
    with pytest.raises(InputError, match=message):
        nbtrain.rlhf(data, **given)


CHATML = (
    "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content + '<e>\n' }}{% endfor %}{% if "
    "add_generation_prompt %}{{ '<s>assistant\n' }}{% endif %}"
)


@pytest.mark.parametrize(
    ("markers", "template", "end"),
    [(None, None, "<|endoftext|>"), (("\n\n人類:", "\n\n助理:"), CHATML, "<|endoftext|>"), (None, CHATML, "<e>")],
)
def test_exactly_the_replies_and_their_ends_are_trained(gpt2, markers, template, end):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<s>", "<e>"], "pad_token": tokenizer.eos_token})
    tokenizer.chat_template = template
    dialogue = Dialogue(tokenizer, markers)
    turns = [*TURNS[:2], {"role": "user", "content": "Say Hello {{ 1 }} 好"}]
    [row] = dialogue.encode([(turns, "Hello")])
    trained = tokenizer.decode([token for token, is_trained in zip(row.ids, row.trained, strict=True) if is_trained])
    assert trained.replace(" ", "") == f"Hello{end}Hello{end}"
    assert "Say Hello {{ 1 }} 好" in tokenizer.decode(row.ids)
    asked = dialogue.prompt_ids(turns)
    assert row.ids[: len(asked)] == asked
    assert ("人類" in tokenizer.decode(asked)) == bool(markers)
    short = row.fitted(5, 7)
    assert (len(short.ids), short.ids[-1], short.trained[-1]) == (7, dialogue.end_ids[0], 1)


def test_a_function_is_known_by_its_code_and_values():
    def key(source, name="cell"):
        namespace = {"__name__": "__main__"}
        exec(compile(source, name, "exec"), namespace)
        return functions.pack(namespace["f"], "--reward")[1]

    source = (
        "words = {'a', 'b'}\ndef count(text): return sum(w in words for w in text)\ndef f(p, r): "
        "return [count(t) * 2 for t in r]"
    )
    assert key(source) == key("other = 1\n\n" + source.replace("'a', 'b'", "'b', 'a'"), "another cell")
    assert (
        len(
            {
                key(source),
                key(source.replace("'a'", "'c'")),
                key(source.replace("* 2", "* 3")),
                key(source.replace("sum", "max")),
            }
        )
        == 4
    )
    with pytest.raises(InputError, match="cannot be sent"):
        key("import threading\nlock = threading.Lock()\ndef f(p, r): return lock")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "records", "pairs"),
    [
        ("hh_harmless_base/test.jsonl", 2009, 2009),
        ("hh_mixed/test_prefs.jsonl", 993, 993),
        ("rm_static_shape/train.parquet", 100, 100),
        ("dpo_mixed/dpo_en_demo.json", 300, 300),
        ("dpo_mixed/dpo_zh_demo.json", 300, 300),
        ("alpaca/alpaca_zh_demo.json", 1000, 0),
        ("sharegpt/sharegpt_zh_200.jsonl", 200, 0),
        ("openai_messages/kto_en_demo.json", 300, 0),
    ],
)
def test_public_files(public_data, name, records, pairs):
    found, findings = read(to_source(public_data / "rlhf" / name))
    assert (len(found), sum(len(record.pairs) for record in found)) == (records, pairs), findings


@pytest.mark.real_data
def test_ranked_outputs_give_all_their_pairs(public_data):
    path = public_data / "rlhf/oasst_zh/oaast_rm_zh.json"
    distinct = [len({reply.strip() for reply in row["output"]}) for row in json.loads(Path(path).read_text())]
    assert sum(len(record.pairs) for record in read(path)[0]) == sum(n * (n - 1) // 2 for n in distinct)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"input": "2+2?", "output": "4"}, ["2+2?", "4"]),
        ({"Instruction": "Translate", "Input": "chat", "Output": "cat"}, ["Translate\nchat", "cat"]),
        (
            {
                "system": "Be brief",
                "messages": json.dumps([{"role": "user", "content": "😀", "name": None}, assistant("Hi")], indent=1),
            },
            ["Be brief", "😀", "Hi"],
        ),
        (
            {"prompt": "Write a play", "chosen": "User: hi\nAssistant: hello"},
            ["Write a play", "User: hi\nAssistant: hello"],
        ),
        ({"instruction": "Why?", "output": "So", "history": TURNS[:2]}, ["Hi", "Hello", "Why?", "So"]),
    ],
)
def test_no_part_of_a_prompt_is_lost_or_doubled(row, said):
    [record], _ = read([row])
    assert [*(turn["content"] for turn in record.prompt), record.reply] == said


def test_a_stage_with_data_of_another_kind_holds_out_its_own():
    report = nbtrain.rlhf(PAIRS[["prompt", "chosen"]][:100], rm_data=PAIRS[100:], check=True)
    assert report.tables["Stages"].iloc[1].tolist() == ["rm (pairs)", 108, 12]

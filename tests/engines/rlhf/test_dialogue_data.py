"""Services' dialogue formats, as `--check` shows them."""

import json

import datasets
import pandas as pd
import pytest
from checks import json_lines, text_file, told, without_helper_process  # noqa: F401
from transformers import AutoTokenizer, GPT2Config

import nbtrain
from nbtrain import InputError
from nbtrain.engines.rlhf.data.dialogue import Dialogue

CALL = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
RESULT = "<tool_response>\n7\n</tool_response>"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


ASK, YES, NO = say("user", "Q@"), say("assistant", "Yes"), say("assistant", "No")
CALLING = say("assistant", None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": 1}'}}])


def rows_like(row):
    return [json.loads(json.dumps(row).replace("@", str(number))) for number in range(12)]


@pytest.fixture
def check(gpt2):
    GPT2Config(n_positions=512).save_pretrained("roomy")
    text_file("roomy/model.safetensors", "")  # A check opens no weights.
    given = {"model": "roomy", "tokenizer": gpt2, "human_text": "U:", "assistant_text": "A:"}
    return lambda data: nbtrain.rlhf(data, check=True, **given)


def first(findings):
    """The first example, with a dot for each end token, and without the space after a marker."""
    return findings.examples[0].replace("<|endoftext|>", ".").replace(": ", ":").replace("⟦ ", "⟦")


PAIR = "Chosen:\nU:Q0A:⟦Yes.⟧\nRejected:\nU:Q0A:⟦No.⟧"
SHAPES = {
    "weight 0": ({"messages": [ASK, NO | {"weight": 0}, ASK, YES]}, "U:Q0A:No.U:Q0A:⟦Yes.⟧"),
    "loss mask": ({"messages": [ASK, YES, ASK, NO | {"loss_mask": False}]}, "U:Q0A:⟦Yes.⟧"),
    "developer": ({"messages": [say("developer", "Hi"), ASK, YES]}, "HiU:Q0A:⟦Yes.⟧"),
    "system prompt": ({"system_prompt": "Hi", "question": "Q@", "response": "Yes"}, "HiU:Q0A:⟦Yes.⟧"),
    "context": ({"instruction": "Q@", "context": "C", "response": "Yes"}, "U:Q0\nCA:⟦Yes.⟧"),
    "built prompt": ({"instruction": "Q@", "output": "Yes", "prompt": "# Q@ # Yes"}, "U:Q0A:⟦Yes.⟧"),
    "one line": ({"text": "### Human: Q@### Assistant: Yes"}, "U:Q0A:⟦Yes.⟧"),
    "json reply": ({"instruction": "Q@", "output": [{"k": "é"}]}, 'U:Q0A:⟦[{"k":"é"}].⟧'),
    "code": ({"prompt": "Q@", "completion": "\n\treturn x\n"}, "U:Q0A:⟦\treturn x.⟧"),
    "parts": (
        {
            "messages": [
                ASK,
                say("assistant", [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "a"}, "b"]),
            ]
        },
        "U:Q0A:⟦a\nb.⟧",
    ),
    "openai pairs": ({"input": {"messages": [ASK]}, "preferred_output": [YES], "non_preferred_output": [NO]}, PAIR),
    "named pairs": ({"question": "Q@", "response_chosen": "Yes", "response_rejected": "No"}, PAIR),
    "ranked dialogues": ({"question": "Q@", "answer": [[ASK, YES], [ASK, NO]]}, PAIR),
    "scored": (
        {"instruction": "Q@", "completions": [{"response": "No", "score": 1}, {"response": "Yes", "score": 9}]},
        PAIR,
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape_reaches_the_model_as_meant(check, name):
    row, expected = SHAPES[name]
    assert first(check(json_lines(rows_like(row)))) == expected


TOOL_USE = {
    "openai": [ASK, CALLING, say("tool", "7"), YES],
    "anthropic": [
        ASK,
        say("assistant", [{"type": "tool_use", "name": "f", "input": {"a": 1}}]),
        say("user", [{"type": "tool_result", "content": "7"}]),
        YES,
    ],
    "gemini": [
        {"role": "user", "parts": [{"text": "Q@"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "f", "args": {"a": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": 7}}]},
        {"role": "model", "parts": [{"text": "Yes"}]},
    ],
}


@pytest.mark.parametrize("name", TOOL_USE)
def test_calls_are_learned_and_results_are_context(check, name):
    findings = check(json_lines(rows_like({"messages": TOOL_USE[name]})))
    assert first(findings) == (f"U:Q0A:⟦{CALL}.⟧U:{RESULT}A:⟦Yes.⟧".replace(": ", ":"))


def test_a_template_that_knows_tools_writes_them_itself(gpt2):
    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}has {{ tool.function.name }};{% endfor %}{% for turn in messages %}"
        "[{{ turn.role }}]{{ turn.content }}{% for call in turn.tool_calls %}run {{ call.function.name }}{% endfor %}"
        "{{ eos_token if turn.role == 'assistant' }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    calling = say("assistant", "", tool_calls=[{"function": {"name": "sum", "arguments": {}}}])
    prompt = [ASK | {"tools": [{"function": {"name": "sum"}}]}, calling, say("tool", "7")]
    [row] = Dialogue(tokenizer, None).encode([(prompt, "Yes")])
    end = tokenizer.eos_token
    assert tokenizer.decode(row.ids) == f"has sum;[user]Q@[assistant]run sum{end}[tool]7[assistant]Yes{end}"
    learned = [token for token, trained in zip(row.ids, row.trained, strict=True) if trained]
    assert tokenizer.decode(learned) == f"run sum{end}Yes{end}"


def test_a_json_feature_is_parsed(check):
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    rows = datasets.Dataset.from_list(rows_like(SHAPES["weight 0"][0]), features)
    rows.to_parquet("a.parquet")
    assert first(check(rows)) == first(check("a.parquet")) == SHAPES["weight 0"][1]


def test_pictures_are_refused_by_name(check):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Q@"}]
    with pytest.raises(InputError, match="12 rows with image parts"):
        check(json_lines(rows_like({"messages": [say("user", parts), YES]})))


@pytest.mark.parametrize(("column", "good", "bad"), [("label", 1, -1), ("is_good", True, False)])
def test_bad_replies_stay_out_of_sft(check, column, good, bad):
    rows = [
        *rows_like({"prompt": "R@", "reply": "No", column: bad}),
        *rows_like({"prompt": "Q@", "reply": "Yes", column: good}),
    ]
    findings = check(json_lines(rows))
    assert first(findings) == "U:Q0A:⟦Yes.⟧"
    assert findings.tables["Stages"][["train", "eval"]].to_numpy().sum() == 12
    with pytest.raises(InputError, match="marks every reply as bad"):
        check(json_lines(rows[:12]))


def test_unread_fields_are_listed_and_a_possible_verdict_is_offered(check):
    rows = rows_like({"messages": [ASK, YES | {"mood": {"tone": "dry"}}], "liked": True})
    rows[3]["liked"] = False
    findings = check(json_lines(rows))
    assert sorted(findings.unused) == ["liked", "messages.mood.tone"]
    assert "add --label liked" in told(findings)


@pytest.mark.parametrize("replies", [("$1,200.50", "$3.10"), ("1", "1.25"), ("TRUE", "false")])
def test_replies_in_a_csv_file_are_not_typed(check, replies):
    frame = pd.DataFrame({"question": [f"Q{n}" for n in range(12)], "answer": replies * 6})
    assert first(check(text_file("a.csv", frame.to_csv(index=False)))) == f"U:Q0A:⟦{replies[0]}.⟧"

"""The prompt that a model is asked with is the start of what it was trained on, however its template differs."""

import families
import pandas as pd
import pytest
import torch
import transformers
from in_process import InProcess

from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import as_reply, as_turn
from nbtrain.engines.rlhf.rewards import Replies
from nbtrain.engines.rlhf.train.rewards import load_rewards

THINKS, EMPTY = "<think>\nhm\n</think>\n\nYes.", "<think>\n\n</think>\n\n"


def template(before_last="", asking=""):
    return (
        "{% for turn in messages %}<s>{{ turn.role }}\n"
        f"{{% if loop.last and turn.role == 'assistant' %}}{before_last}{{% endif %}}"
        "{{ turn.content }}</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<s>assistant\n{asking}{{% endif %}}"
    )


SYSTEM_IN_LAST_TURN = (
    "{% for turn in messages if turn.role != 'system' %}<s>{{ turn.role }}\n"
    "{% if loop.last and turn.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ turn.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
CASES = {
    "plain": (template(), "Yes.", THINKS),
    "an empty block in finished dialogues": (template(EMPTY), f"{EMPTY}Yes.", THINKS),
    "an open block in both": (template(EMPTY, "<think>\n"), "\n</think>\n\nYes.", "hm\n</think>\n\nYes."),
    "an open block in prompts": (template("", "<think>\n"), "\n</think>\n\nYes.", "hm\n</think>\n\nYes."),
    "a closed block in both": (template(EMPTY, EMPTY), "Yes.", THINKS),
    "a system prompt that moves": (SYSTEM_IN_LAST_TURN, "Yes.", THINKS),
}


@pytest.mark.parametrize("case", CASES)
def test_the_prompt_is_a_prefix_and_all_after_it_is_trained(case, llama):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.add_special_tokens({"eos_token": "</s>", "bos_token": "<s>"})
    tokenizer.chat_template, *expected = CASES[case]
    dialogue = Dialogue(tokenizer, None)
    said = {"system": "Be kind.", "user": "Hi", "assistant": "Hello"}
    for roles in (["user"], ["system", "user", "assistant", "user"]):
        prompt = [{"role": role, "content": said[role]} for role in roles]
        served = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        for row, text in zip(dialogue.encode([(prompt, "Yes."), (prompt, THINKS)]), expected, strict=True):
            assert row.ids[: row.prompt_length] == dialogue.prompt_ids(prompt) == served
            assert all(row.trained[len(served) :]) and tokenizer.decode(row.ids[len(served) :]) == f"{text}</s>"
    assert dialogue.cut(expected[0]) == "Yes."


def test_a_thinking_model_gives_the_reply_that_it_was_taught():
    model = families.build("qwen3", "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = template(EMPTY)
    tokenizer.save_pretrained(model)
    data = pd.DataFrame({"prompt": [f"Why {n}?" for n in range(20)], "chosen": "The fox was hungry."})
    done = InProcess("rlhf", {"data": data, "model": model, "lr": 1e-2, "max_steps": 50, "eval_every": 50}).train()
    assert done.predictor("sft", "sft").generate(["Why 3?"]) == [["The fox was hungry."]]


# These two follow the shapes of GLM-4.5's template and of gpt-oss's.
NEXT_TURN_ENDS_A_REPLY = (
    "{% for turn in messages %}<|{{ turn.role }}|>\n"
    "{% if turn.role == 'assistant' %}<think></think>\n{% endif %}{{ turn.content }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>{{ call.function.name }}</tool_call>{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
ONLY_THE_LAST_REPLY_STOPS = (
    "{% for turn in messages %}<|start|>{{ turn.role }}"
    "{% if turn.tool_calls %} to={{ turn.tool_calls[0].function.name }}<|message|>{}<|call|>"
    "{% elif turn.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('Nothing was called.') }}"
    "{% elif turn.role != 'assistant' %}<|message|>{{ turn.content }}<|end|>"
    "{% else %}<|channel|>final<|message|>{{ turn.content }}"
    "{{ '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
MARKS = [
    f"<|{name}|>" for name in ["user", "assistant", "tool", "start", "message", "channel", "call", "return", "end"]
]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "clock", "arguments": {}}}]}
TALK = [{"role": role, "content": text} for role, text in (("user", "Hi"), ("assistant", "Hello"), ("user", "When?"))]
ENDINGS = {
    "glm": (
        *(NEXT_TURN_ENDS_A_REPLY, ["</s>", "<|user|>", "<|tool|>"]),
        "Hello<|user|>\n<think></think>\nNoon.<|user|>",
        "Hello<|user|>\n<think></think>\n<tool_call>clock</tool_call><|tool|>",
    ),
    "gpt-oss": (
        *(ONLY_THE_LAST_REPLY_STOPS, ["<|return|>", "</s>", "<|call|>"]),
        "Hello<|channel|>final<|message|>Noon.<|return|>",
        "Hello to=clock<|message|>{}<|call|>",
    ),
}


def model_with(template, ends):
    model = families.build("llama", "model", vocab_size=640)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(MARKS, special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(model)
    ids = tokenizer.convert_tokens_to_ids(ends)
    transformers.GenerationConfig(eos_token_id=ids).save_pretrained(model)
    return model, tokenizer, ids


@pytest.mark.parametrize("case", ENDINGS)
def test_earlier_replies_end_as_they_are_served_and_the_last_as_the_model_stops(case):
    template, ends, *trained = ENDINGS[case]
    _, tokenizer, ids = model_with(template, ends)
    dialogue = Dialogue(tokenizer, None, own_ends=ids)
    for prompt in (TALK, [*TALK, CALL, {"role": "tool", "content": "12:00"}]):
        served = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        [row] = dialogue.encode([(prompt, "Noon.")])
        assert row.ids[: row.prompt_length] == dialogue.prompt_ids(prompt) == served
    for row, text in zip(dialogue.encode([(TALK, "Noon."), (TALK, as_reply(CALL))]), trained, strict=True):
        assert tokenizer.decode([token for token, flag in zip(row.ids, row.trained, strict=True) if flag]) == text


@pytest.mark.parametrize("case", ENDINGS)
def test_a_tuned_model_keeps_its_own_end_tokens_and_stops_in_plain_transformers(case):
    model, tokenizer, ids = model_with(*ENDINGS[case][:2])
    data = pd.DataFrame({"prompt": [[*TALK[:2], {"role": "user", "content": f"Why {n}?"}] for n in range(20)]})
    options = {"model": model, "lr": 1e-2, "max_steps": 50, "eval_every": 50}
    done = InProcess("rlhf", {"data": data.assign(chosen="The fox."), **options}).train()
    tuned = transformers.AutoModelForCausalLM.from_pretrained(done.model("sft", "sft"))
    assert sorted(tuned.generation_config.eos_token_id) == sorted(ids)
    inputs = tokenizer.apply_chat_template(data["prompt"][3], add_generation_prompt=True, return_tensors="pt")
    reply = tuned.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :].tolist()
    assert reply[-1] in ids and tokenizer.decode(reply[:-1]).endswith("The fox.")
    assert done.predictor("sft", "sft").generate([data["prompt"][3]]) == [["The fox."]]


def test_a_chat_reward_model_gets_the_dialogue_in_its_own_template():
    model, tokenizer, _ = model_with(template(), ["</s>"])
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).eval()
    judge.save_pretrained(model)
    options = {"trust_remote_code": False, "reward_label": None}
    rewards = load_rewards([model], options, torch.device("cpu"), plain=False)
    prompts, texts = [TALK, TALK[:1]], ["Noon, or a little later.", "Yes?"]
    records = [Record(number, prompt) for number, prompt in enumerate(prompts)]
    expected = [
        judge(**tokenizer.apply_chat_template([*prompt, as_turn(text)], return_tensors="pt")).logits.item()
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    assert rewards(Replies(records, texts, [[], []], 0, 1))["reward"].tolist() == pytest.approx(expected, abs=1e-5)

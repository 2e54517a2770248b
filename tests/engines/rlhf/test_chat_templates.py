"""The prompt that a model is asked with is the start of what it was trained on, however its template differs."""

import families
import pandas as pd
import pytest
import transformers
from helpers import InProcess

from nbtrain.engines.rlhf.data.dialogue import Dialogue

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

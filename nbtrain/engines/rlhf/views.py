"""The same few prompts answered by each model so far, side by side."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from nbtrain.core.files import read_json, write_json
from nbtrain.core.text import shortened
from nbtrain.engines.rlhf.data.turns import Turn, transcript
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.models.generation import Generator
from nbtrain.training.reporter import panel_table

Scorer = Callable[[Sequence[Sequence[Turn]], Sequence[str]], list[float]]

_FILE = "answers.json"
_NEW_TOKENS = 40


def report_answers(setup: Setup, model: Any, step: int, score: Scorer | None = None) -> None:
    """Step 0 is the model that the stage started from, and keeps its column from then on."""
    context, dialogue = setup.context, setup.dialogue
    prompts = [record.prompt for record in setup.shown]
    new = min(_NEW_TOKENS, setup.options.max_new_tokens, setup.limit // 2)
    decoding = {
        "do_sample": True,
        "top_p": 0.9,
        "top_k": 0,
        "temperature": 0.8,
        "max_new_tokens": new,
        "eos_token_id": dialogue.end_ids,
        "seed": 0,
    }
    encoded = [dialogue.prompt_ids(prompt)[-min(setup.prompt_most, setup.limit - new) :] for prompt in prompts]
    replies = [
        dialogue.cut(texts[0]) for texts in Generator(model, dialogue.tokenizer).continuations(encoded, decoding)
    ]
    if not context.is_main:
        return
    asked = [shortened(transcript(prompt)[::-1], 240)[::-1] for prompt in prompts]
    if step == 0:
        inherited = read_json(context.stage_folder("sft") / _FILE, {}) if "sft" in setup.earlier else {}
        inherited = inherited if inherited.get("prompt") == asked else {"prompt": asked}
        write_json(context.folder / _FILE, inherited | {"sft" if "sft" in setup.earlier else "start": replies})
    columns: dict[str, list[Any]] = read_json(context.folder / _FILE) | ({setup.stage: replies} if step else {})
    del columns["prompt"]
    if score:
        columns = {
            name: [
                [[text + " ", None], [f"{value:+.2f}", True]]
                for text, value in zip(texts, score(prompts, texts), strict=True)
            ]
            for name, texts in columns.items()
        }
    context.report.samples(
        step,
        [panel_table("Replies, with their scores" if score else "Replies", pd.DataFrame({"prompt": asked, **columns}))],
    )

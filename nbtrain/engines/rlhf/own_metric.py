"""What --metric is given in a stage that is evaluated without generating: the likeliest replies, and the data's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.models.generation import Generator
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampling
from nbtrain.training.evaluation import pairs_of
from nbtrain.training.ranks import map_rows

_LONGEST_REPLY, _ROWS_AT_ONCE = 256, 32


def room_for_replies(tokenizer: Any, records: Sequence[Record], limit: int) -> int:
    """Enough new tokens for a reply somewhat longer than any of the data's."""
    longest = max(map(len, tokenizer([record.reply or "" for record in records], verbose=False)["input_ids"]))
    return min(longest * 3 // 2 + 8, _LONGEST_REPLY, limit // 2)


def greedy_replies(
    model: Any,
    dialogue: Dialogue,
    records: Sequence[Record],
    new: int,
    limit: int,
    check_cancelled: Callable[[], None] = lambda: None,
) -> list[str]:
    prompts = [dialogue.prompt_ids(record.prompt)[-(limit - new) :] for record in records]
    sampled = Rollout(model).sample(
        prompts, Sampling(new, dialogue.end_ids, do_sample=False), check_cancelled=check_cancelled
    )
    text_after = Generator(model, dialogue.tokenizer).text_after
    return [dialogue.cut(text_after(prompt, one.tokens)) for prompt, one in zip(prompts, sampled, strict=True)]


def held_out_replies(setup: Setup, model: Any) -> pd.DataFrame | None:
    """None without --metric, since writing replies takes far longer than scoring the data's."""
    if not setup.options.metric:
        return None
    held, new = setup.held, room_for_replies(setup.dialogue.tokenizer, setup.held, setup.limit)

    def write(rows: np.ndarray) -> list[str]:
        return greedy_replies(model, setup.dialogue, [held[row] for row in rows], new, setup.limit)

    rows = np.arange(len(held))
    # Under ZeRO-3 all ranks must make the same passes.
    batches = np.array_split(rows, -(-len(rows) // _ROWS_AT_ONCE))
    replies = write(rows) if setup.options.deepspeed else map_rows(batches, write, setup.context)
    return pairs_of((record.truth for record in held), replies)

"""The replies that an evaluation writes: for the Samples tab, and for --metric."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.files import read_json, write_json
from nbtrain.core.text import shortened
from nbtrain.engines.rlhf.data.dialogue import Dialogue
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.setup import Setup
from nbtrain.models.attention import affords_views
from nbtrain.models.generation import Generator
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampling
from nbtrain.training.evaluation import pairs_of
from nbtrain.training.ranks import map_rows
from nbtrain.training.reporter import panel_table

_LONGEST_REPLY, _ROWS_AT_ONCE = 256, 32
_FILE = "answers.json"
_NEW_TOKENS = 40
_COMPARED_ROWS, _REPLY_CHARACTERS = 6, 500


def room_for_replies(tokenizer: Any, records: Sequence[Record], limit: int) -> int:
    """Return enough new tokens for a reply somewhat longer than any of the data's."""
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
    """Return the replies, or None without --metric, since writing them takes far longer than scoring the data's."""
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


def report_answers(
    setup: Setup, model: Any, step: int, score: Callable[[list[str]], list[float]] | None = None
) -> None:
    """Step 0 is the model that the stage started from, and keeps its column from then on."""
    with setup.context.report.view("Samples"):
        if affords_views(model, setup.context.report, step):
            _report_answers(setup, model, step, score)


def _report_answers(setup: Setup, model: Any, step: int, score: Callable[[list[str]], list[float]] | None) -> None:
    context, dialogue = setup.context, setup.dialogue
    new = min(_NEW_TOKENS, setup.options.max_new_tokens or _NEW_TOKENS, setup.limit // 2)
    prompts = [dialogue.prompt_ids(one.prompt)[-min(setup.prompt_most, setup.limit - new) :] for one in setup.shown]
    sampling = Sampling(new, dialogue.end_ids, temperature=0.8, top_p=0.9)
    sampled = Rollout(model).sample(prompts, sampling, [[number] for number in range(len(prompts))])
    text_after = Generator(model, dialogue.tokenizer).text_after
    replies = [dialogue.cut(text_after(prompt, one.tokens)) for prompt, one in zip(prompts, sampled, strict=True)]
    if not context.is_main:
        return
    asked = [_last_part(transcript(record.prompt)) for record in setup.shown]
    if step == 0:
        inherited = read_json(context.stage_folder(setup.imitator.name) / _FILE, {}) if setup.imitator else {}
        inherited = inherited if inherited.get("prompt") == asked else {"prompt": asked}
        write_json(context.folder / _FILE, inherited | {setup.imitator.name if setup.imitator else "start": replies})
    columns: dict[str, list[Any]] = read_json(context.folder / _FILE) | ({setup.stage: replies} if step else {})
    del columns["prompt"]
    if score:
        columns = {
            name: [_with_score(text, value) for text, value in zip(texts, score(texts), strict=True)]
            for name, texts in columns.items()
        }
    context.report.samples(
        step,
        [panel_table("Replies, with their scores" if score else "Replies", pd.DataFrame({"prompt": asked, **columns}))],
    )


def group_table(
    record: Record, replies: Sequence[Mapping[str, Any]], advantages: np.ndarray, eos_penalty: float
) -> dict[str, Any]:
    """Return one prompt's replies, best first. Each of `replies` is a row as `predictions` has it."""
    frame = pd.DataFrame(list(replies)).rename(columns={"prediction": "reply", "score": "reward"})
    frame["reply"] = [
        _both_ends(text) + "…" * (not ended) for text, ended in zip(frame["reply"], frame["ended"], strict=True)
    ]
    if eos_penalty:
        frame["penalty for not ending"] = np.where(frame["ended"], 0.0, -eos_penalty)
    frame = frame.drop(columns=["length", "ended"]).assign(advantage=advantages)
    answers = "".join(f" · {name}: {_last_part(str(value), 60)}" for name, value in record.read.items())
    title = f"Replies to: {_last_part(transcript(record.prompt))}{answers}"
    return panel_table(title, frame.sort_values("advantage", ascending=False, kind="stable"))


def before_and_now(setup: Setup, predictions: pd.DataFrame, step: int) -> dict[str, Any]:
    rows, path = predictions.head(_COMPARED_ROWS), setup.context.folder / _FILE
    now = [_with_score(_both_ends(text), score) for text, score in zip(rows["prediction"], rows["score"], strict=True)]
    if step == 0:
        write_json(path, {setup.imitator.name if setup.imitator else "start": now})
    columns = {"prompt": list(map(_last_part, rows["prompt"]))} | read_json(path) | ({setup.stage: now} if step else {})
    return panel_table("The likeliest replies, with their rewards", pd.DataFrame(columns))


def _with_score(text: str, score: float) -> list[list[Any]]:
    return [[text + " ", None], ["no score" if np.isnan(score) else f"{score:+.2f}", True]]


def _last_part(text: str, most: int = 240) -> str:
    return shortened(text[::-1], most)[::-1]


def _both_ends(text: str) -> str:
    """An answer mostly comes last."""
    half = _REPLY_CHARACTERS // 2
    return text if len(text) <= _REPLY_CHARACTERS else f"{text[:half]} … {text[-half:]}"

"""Look at the rewards before a run starts: whether rows have answers, and what functions make of two rows."""

import dataclasses
import pickle
import sys
from collections.abc import Sequence

import cloudpickle
import pandas as pd

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed, counted, listing
from nbtrain.core.text import shortened
from nbtrain.data.findings import Findings
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.reward_specs import Spec, check_of, is_model, name_of
from nbtrain.engines.rlhf.rewards.checks import Check
from nbtrain.engines.rlhf.rewards.replies import Replies
from nbtrain.engines.rlhf.rewards.weighted import without_model

TITLE = "The rewards of two made-up replies"
_REPLIES = ("The answer is 42.", "I do not know.")


def look_for_answers(specs: Sequence[Spec], records: list[Record], findings: Findings) -> None:
    for kind, column in filter(None, map(check_of, specs)):
        check, what = Check(kind, column), "number" if kind == "number" else "answer"
        lacking = [record.index for record in records if not check.answers(record)]
        if len(lacking) == len(records):
            other = f", or use exact:{column}" if kind == "number" else ""
            raise InputError(f"--reward {kind}:{column} finds no {what} in {column}. Name another column{other}.")
        if kind == "number" and (rows := [record.index for record in records if check.has_fraction(record)]):
            findings.warnings.append(
                f"number:{column} reads only the last number, which in {counted(len(rows), 'row')} (index "
                f"{listing(rows)}) is a fraction's denominator. Write those as decimals, or use a function."
            )
        if lacking:
            text = f"{kind}:{column} skips {counted(len(lacking), 'row')} with no {what} (index {listing(lacking)})."
            (findings.warnings if len(lacking) > len(records) / 5 else findings.notes).append(text)


def try_rewards(specs: Sequence[Spec], records: list[Record], findings: Findings) -> None:
    """A function is called in a process of its own, as it will be in training."""
    rows = [dataclasses.replace(record, index=None) for record in (records * 2)[:2]]
    # There is no tokenizer here, so bytes stand in for tokens.
    replies, scores = Replies(rows, _REPLIES, [list(text.encode()) for text in _REPLIES]), []
    for spec in (spec for spec in specs if not is_model(spec)):
        if isinstance(spec, str):
            scores.append(pd.Series(_scores(spec, replies), name=spec))
            continue
        try:
            packed = cloudpickle.dumps((spec, replies))
        except Exception:  # Storing the function fails too, and explains.
            continue
        try:
            scores.append(pd.Series(helper_process.call(f"{__name__}:in_helper", sys.path, packed), name=name_of(spec)))
        except RunFailed as error:
            raise InputError(f"--reward {name_of(spec)} does not run in a process of its own: {error}") from None
    if scores:
        asked = [shortened(transcript(record.prompt), 80) for record in rows]
        findings.tables[TITLE] = pd.concat([pd.DataFrame({"prompt": asked, "reply": _REPLIES}), *scores], axis=1)


def in_helper(search_path: list[str], packed: bytes) -> list[float | None]:
    sys.path += search_path
    return _scores(*pickle.loads(packed))


def _scores(spec: Spec, replies: Replies) -> list[float | None]:
    reward = without_model(spec)
    assert reward
    return list(reward(replies))

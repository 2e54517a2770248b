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
from nbtrain.engines.rlhf.data.keys import AnswerKeys
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import transcript
from nbtrain.engines.rlhf.reward_specs import Spec, check_of, is_model, name_of
from nbtrain.engines.rlhf.rewards.replies import Replies
from nbtrain.engines.rlhf.rewards.weighted import without_model

TITLE = "The rewards of two made-up replies"
_SHOWN_KEYS = 5
_REPLIES = ("The answer is 42.", "I do not know.")


def look_for_answers(specs: Sequence[Spec], records: list[Record], findings: Findings) -> None:
    """Show the keys that each check takes, and count the rows that it skips where other rewards still judge them."""
    for kind, column in filter(None, map(check_of, specs)):
        keys = AnswerKeys(kind, column)
        if lacking := [record.index for record in records if not keys.of(record)]:
            if len(lacking) == len(records):
                raise keys.none_found()
            text = f"{kind}:{column} skips {counted(len(lacking), 'row')} with no key (index {listing(lacking)})."
            (findings.warnings if len(lacking) > len(records) / 5 else findings.notes).append(text)
        if kind == "number":
            findings.tables[f"The keys that number:{column} takes"] = _keys_taken(keys, records)


def _keys_taken(keys: AnswerKeys, records: list[Record]) -> pd.DataFrame:
    """The first rows, and the first whose key does not stand in the text as it is taken."""
    rows = [(record.index, listing(keys.cells(record)), listing(keys.of(record))) for record in records]
    odd = [row for row in rows[_SHOWN_KEYS:] if not row[1].endswith(row[2])]
    shown = [
        (index, text if len(text) < 80 else f"…{text[-79:]}", key) for index, text, key in rows[:_SHOWN_KEYS] + odd
    ]
    return pd.DataFrame(shown[: 4 * _SHOWN_KEYS], columns=["row", f"{keys.column} as written", "key"])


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

"""What `--check` shows of the first records. The tokenizer's part runs in a helper process."""

import dataclasses
import heapq
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

from nbtrain.core.text import shortened
from nbtrain.data.findings import EXAMPLES, Example, Findings
from nbtrain.data.sources import Source
from nbtrain.engines.base import NO_FUNCTIONS, with_tokenizer
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import DEFAULT_MARKERS, transcript
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.engines.rlhf.stages import METHODS

_TRIED_RECORDS, _LONGEST_RECORDS, _PLAIN_CHARACTERS = 100, 16, 2000


def shown_replies(record: Record, stages: list[str]) -> list[tuple[str, str, bool]] | None:
    """Return each reply with its heading and whether it is imitated, or None if no stage uses the record."""
    if not (users := [METHODS[name] for name in stages if METHODS[name].examples_in(record)]):
        return None
    imitated = record.reply if any(method.imitates for method in users) else None
    fullest = max((method.shown(record) for method in reversed(users)), key=len)
    return [(heading, reply, reply == imitated) for heading, reply in fullest]


def replies_of(record: Record) -> set[str]:
    pairs = (reply for pair in record.pairs for reply in pair)
    return {*filter(None, [record.reply]), *pairs, *(reply for reply, _ in record.rated)}


def longest_records(records: list[Record]) -> list[Record]:
    """Choose them by their characters, which spares the memory plan from tokenising them all."""

    def characters(record: Record) -> int:
        return sum(len(turn["content"]) for turn in record.prompt) + max(map(len, replies_of(record)), default=0)

    return heapq.nlargest(_LONGEST_RECORDS, records, key=characters)


def pending_examples(options: RlhfOptions, records: list[Record]) -> Callable[[], Findings]:
    assert options.model and options.stages
    stages = options.stages
    first = list(islice((record for record in records if shown_replies(record, stages) is not None), _TRIED_RECORDS))
    first, longest = (
        [dataclasses.replace(record, index=None, columns={}, row={}, read={}) for record in some]
        for some in (first, longest_records(records))
    )
    plain: list[Example] = [
        [
            (shortened(transcript(record.prompt), _PLAIN_CHARACTERS), False),
            *(
                piece
                for heading, reply, _ in shown_replies(record, stages) or ()
                for piece in (
                    (f"\n\n{heading.strip() or DEFAULT_MARKERS[1].strip()} ", False),
                    (shortened(reply, _PLAIN_CHARACTERS), True),
                )
            ),
        ]
        for record in first[:EXAMPLES]
    ]
    # The helper needs no data but these records.
    sources = {name: Source(value.name) for name, value in vars(options).items() if isinstance(value, Source)}
    changes: dict[str, Any] = {**sources, **NO_FUNCTIONS, "reward": options.reward and "reward", "reward_weights": None}
    arguments = (dataclasses.replace(options, **changes), splits.has_only_bare_prompts(options), first, longest)
    function = "nbtrain.engines.rlhf.data.encoding:load_and_show"
    return partial(with_tokenizer, function, options.tokenizer or options.model, arguments, plain)

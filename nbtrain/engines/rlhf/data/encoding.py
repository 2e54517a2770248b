"""Records as tokens within a model's length. It needs no torch, so `--check` shows what training gets."""

import dataclasses
from bisect import bisect_left
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import counted
from nbtrain.data.findings import EXAMPLES, Example, Findings
from nbtrain.engines.base import decoded
from nbtrain.engines.rlhf.data import splits
from nbtrain.engines.rlhf.data.dialogue import Dialogue, Encoded
from nbtrain.engines.rlhf.data.preview import longest_records, replies_of, shown_replies
from nbtrain.engines.rlhf.data.records import Record
from nbtrain.engines.rlhf.data.turns import Turn, as_turn, tools_of
from nbtrain.engines.rlhf.options import RlhfOptions
from nbtrain.models import revisions
from nbtrain.models.folders import read_notes
from nbtrain.models.memory import Lengths
from nbtrain.models.tokenizers import end_ids_of, length_limit, load_config, load_tokenizer


class Encoder:
    def __init__(self, options: RlhfOptions, only_bare_prompts: bool) -> None:
        assert options.model
        self._overlong = options.overlong
        tokenizer = load_tokenizer(options.tokenizer or options.model, options.trust_remote_code)
        self.limit = length_limit(load_config(options.model, options.trust_remote_code), tokenizer)
        self.most = min(options.max_length, self.limit)
        self.prompt_most = min(options.prompt_max_length or self.most * 3 // 4, self.most - 2)
        inherited = read_notes(Path(options.model), "rlhf") or {}
        markers = splits.markers_of(options) or (inherited.get("markers") and tuple(inherited["markers"]))
        plain = only_bare_prompts and not (markers or tokenizer.chat_template)
        own_ends = () if options.tokenizer else end_ids_of(options.model, options.trust_remote_code)
        self.dialogue = Dialogue(tokenizer, markers, plain=plain, own_ends=own_ends)
        self.dialogue.most_tokens = self.most
        self.dialogue.joined = options.prompt if "," in (options.prompt or "") else None

    def fits(self, records: list[Record]) -> tuple[list[Record], dict[str, pd.Index]]:
        if self._overlong == "truncate":
            return records, {}
        advice = "which --overlong truncate would keep"
        dropped: dict[str, list[Any]] = {
            f"with a prompt over {self.prompt_most:,} tokens, {advice}": [],
            f"over {self.most:,} tokens in all, {advice}": [],
        }
        long_prompts, long_dialogues = dropped.values()
        kept = []
        for record in map(self._with_latest_turns, records):
            if len(self.dialogue.prompt_ids(record.prompt)) > self.prompt_most:
                long_prompts.append(record.index)
                continue
            replies = replies_of(record)
            encoded = self.dialogue.encode([(record.prompt, reply) for reply in replies])
            fitting = {reply for reply, row in zip(replies, encoded, strict=True) if len(row.ids) <= self.most}
            # One long reply among many ranked ones costs only its own pairs.
            pairs = [pair for pair in record.pairs if set(pair) <= fitting]
            if (record.pairs and not pairs) or (replies and not fitting):
                long_dialogues.append(record.index)
                continue
            rated = [one for one in record.rated if one[0] in fitting]
            if len(rated) < len(record.rated) and pairs:
                rated = [(pairs[0][0], True), (pairs[-1][1], False)]
            reply = record.reply if record.reply in fitting else None
            kept.append(dataclasses.replace(record, pairs=pairs, reply=reply, rated=rated))
        return kept, {reason: pd.Index(index) for reason, index in dropped.items()}

    def _with_latest_turns(self, record: Record) -> Record:
        """A long conversation loses its oldest exchanges, as it does in a chat. Its system turn and tools stay."""
        system = [turn for turn in record.prompt[:1] if turn["role"] == "system"]
        starts = [place for place, turn in enumerate(record.prompt) if turn["role"] == "user"]
        tools = {"tools": found} if (found := tools_of(record.prompt)) else {}

        def prompt_from(start: int) -> list[Turn]:
            first, *rest = system + record.prompt[start:]
            return [first | tools, *rest]

        def fits(start: int) -> bool:
            prompt = prompt_from(start)
            rows = self.dialogue.encode([(prompt, reply) for reply in replies_of(record)])
            is_short = len(self.dialogue.prompt_ids(prompt)) <= self.prompt_most
            return is_short and all(len(row.ids) <= self.most for row in rows)

        if len(starts) < 2 or fits(starts[0]):
            return record
        start = starts[min(bisect_left(starts, True, key=fits), len(starts) - 1)]
        return dataclasses.replace(record, prompt=prompt_from(start), whole_prompt=record.prompt)

    def encode(self, dialogues: list[tuple[Any, str]]) -> list[Encoded]:
        return [row.fitted(self.prompt_most, self.most) for row in self.dialogue.encode(dialogues)]

    def lengths(self, records: list[Record]) -> Lengths:
        """Return the lengths of the longest of these records, as far as the limits let it be."""
        found = [(0, 1)]
        for record in longest_records(records):
            prompt = min(len(self.dialogue.prompt_ids(record.prompt)), self.prompt_most)
            rows = self.encode([(record.prompt, reply) for reply in replies_of(record)])
            found.append((max((len(row.ids) for row in rows), default=prompt), prompt))
        return Lengths(*max(found))

    def show(self, records: list[Record], findings: Findings, stages: list[str]) -> None:
        """`records` have been through `fits`."""
        shown = islice((record for record in records if shown_replies(record, stages) is not None), EXAMPLES)
        findings.marked = [self._example(record, stages) for record in shown]
        if shortened := sum(bool(record.whole_prompt) for record in records):
            findings.notes.append(
                f"The oldest turns of {counted(shortened, 'conversation')} are left out, to fit --max-length."
            )
        if any(
            self.dialogue.writes_out_tools([*record.prompt, as_turn(record.reply or "")]) for record in records[:200]
        ):
            findings.notes.append(
                "The model's chat template has no form for some of the tools, calls and results, so they are written "
                "inside <tools>, <tool_call> and <tool_response>."
            )

    def _example(self, record: Record, stages: list[str]) -> Example:
        tokenizer, pieces = self.dialogue.tokenizer, Example()
        for heading, reply, is_imitated in shown_replies(record, stages) or ():
            [row] = self.encode([(record.prompt, reply)])
            row = row if is_imitated else row.last_reply_only()
            pieces += [(heading, False), *decoded(tokenizer, row.ids, row.trained)]
        if not pieces:
            ids = self.dialogue.prompt_ids(record.prompt)[-self.prompt_most :]
            return decoded(tokenizer, ids, [0] * len(ids))
        return pieces


def load_and_show(
    options: RlhfOptions, only_bare_prompts: bool, records: list[Record], longest: list[Record]
) -> Findings:
    revisions.request(options)
    encoder, findings = Encoder(options, only_bare_prompts), Findings()
    findings.longest = encoder.lengths(longest)
    kept, unfit = encoder.fits(records)
    encoder.show(kept, findings, options.stages or [])
    for reason, index in unfit.items():
        if len(index):
            findings.notes.append(f"Of the first {len(records):,} records, the run will drop {len(index):,} {reason}.")
    return findings

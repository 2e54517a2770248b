"""Write captions for a batch of images: greedily, with beams, or by sampling."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers.generation import logits_process

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.option_types import Integer, Number, OptionType, Switch
from nbtrain.engines.caption.data.words import END, START, UNKNOWN

_KINDS: dict[str, OptionType] = {
    "num_beams": Integer(max=64),
    "max_new_tokens": Integer(max=1000),
    "do_sample": Switch(),
    "length_penalty": Number(),
    **dict.fromkeys(("temperature", "repetition_penalty"), Number(above=0)),
    **dict.fromkeys(("top_p", "min_p"), Number(min=0, max=1)),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size", "min_new_tokens", "seed"), Integer(min=0)),
}


@dataclass(frozen=True)
class Decoding:
    """The names are those of transformers' `generate`."""

    num_beams: int = 1
    max_new_tokens: int = 20
    min_new_tokens: int = 1
    length_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Decoding":
        known = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in known:
                raise InputError(
                    f"{name} is not a decoding setting.{did_you_mean(name, known)} They are {listing(known, 20)}."
                )
            try:
                values |= {} if value is None else {name: _KINDS[name].convert(value)}
            except ValueError as error:
                raise InputError(f"{name} {error}") from None
        return cls(**values)

    def processors(self) -> Any:
        wanted = [
            self.repetition_penalty != 1 and logits_process.RepetitionPenaltyLogitsProcessor(self.repetition_penalty),
            self.no_repeat_ngram_size and logits_process.NoRepeatNGramLogitsProcessor(self.no_repeat_ngram_size),
        ]
        if self.do_sample:
            wanted += [
                logits_process.TemperatureLogitsWarper(self.temperature),
                self.top_k and logits_process.TopKLogitsWarper(self.top_k),
                self.top_p < 1 and logits_process.TopPLogitsWarper(self.top_p),
                self.min_p and logits_process.MinPLogitsWarper(self.min_p),
            ]
        return logits_process.LogitsProcessorList(filter(None, wanted))


def search(decoder: Any, features: torch.Tensor, decoding: Decoding) -> list[tuple[list[int], float]]:
    """Each image's words, and their mean log-probability. If no beam ends, the best unfinished one stands in."""
    images, beams, device = len(features), 1 if decoding.do_sample else decoding.num_beams, features.device
    state = first_state = tuple(part.repeat_interleave(beams, 0) for part in decoder.start(features))
    words, processors = torch.full((images * beams, 1), START, device=device), decoding.processors()
    totals = torch.full((images, beams), -torch.inf, device=device)
    totals[:, 0] = 0
    best: list[tuple[list[int], float]] = [([], -torch.inf)] * images
    best_merit = torch.full((images,), -torch.inf, device=device)
    endings, first_rows = (
        torch.zeros(images, dtype=torch.long, device=device),
        torch.arange(images, device=device) * beams,
    )

    def consider(chosen: torch.Tensor, rows: torch.Tensor, sums: torch.Tensor, length: int) -> None:
        merit = sums / length**decoding.length_penalty
        for image in (chosen & (merit > best_merit)).nonzero()[:, 0].tolist():
            best[image], best_merit[image] = (
                (words[rows[image], 1:].tolist(), float(sums[image]) / length),
                merit[image],
            )

    for length in range(1, decoding.max_new_tokens + 1):
        logits, state = decoder.step(words[:, -1], state)[:2]
        log_p = logits.float().log_softmax(-1)
        log_p[:, [START, UNKNOWN, *[END] * (length <= decoding.min_new_tokens)]] = -torch.inf
        log_p = processors(words, log_p)
        if decoding.do_sample:
            drawn = (log_p - torch.empty_like(log_p).exponential_().log()).argmax(1, keepdim=True)
            log_p = torch.full_like(log_p, -torch.inf).scatter(1, drawn, log_p.gather(1, drawn))
        # Twice the beams, so that enough go on even if the best all end here.
        sums, picks = (totals.view(-1, 1) + log_p).view(images, -1).topk(2 * beams)
        parents, picked = first_rows[:, None] + picks // log_p.shape[1], picks % log_p.shape[1]
        for rank in range(beams):
            ends = (picked[:, rank] == END) & sums[:, rank].isfinite() & (endings < beams)
            consider(ends, parents[:, rank], sums[:, rank], length)
            endings += ends
        totals, going = sums.masked_fill(picked == END, -torch.inf).topk(beams)
        rows = parents.gather(1, going).flatten()
        stuck = (endings == 0) & totals[:, 0].isinf()  # A rule against repeats can forbid every word.
        consider(stuck, first_rows, torch.full_like(best_merit, -1e9), length)
        endings += stuck * beams
        words = torch.cat([words[rows], picked.gather(1, going).view(-1, 1)], dim=1)
        # What no step has replaced is the same for all of an image's beams, and may be large.
        state = tuple(part if any(part is first for first in first_state) else part[rows] for part in state)
        if (endings >= beams).all():
            break
    consider(endings == 0, first_rows, totals[:, 0], words.shape[1] - 1)
    return best

"""Write captions for a batch of images: greedily, with beams, or by sampling."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers.generation import logits_process

from nbtrain.core.errors import InputError
from nbtrain.engines.caption.data.words import END, START, UNKNOWN
from nbtrain.models.decoding import Decoding

_USUAL = {
    "min_new_tokens": 1,
    "length_penalty": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
}
_MOST = {"num_beams": 64, "max_new_tokens": 1000}


def caption_decoding(given: Mapping[str, Any], num_beams: int, max_new_tokens: int) -> Decoding:
    """Check a user's settings, and fill in all the others."""
    decoding = Decoding.checked(given, known=[*_MOST, *_USUAL])
    for name, most in _MOST.items():
        if decoding.get(name, 0) > most:
            raise InputError(f"{name} must be at most {most}.")
    return decoding.with_defaults(**_USUAL, num_beams=num_beams, max_new_tokens=max_new_tokens)


def _processors(decoding: Decoding) -> Any:
    wanted = [
        decoding.get("repetition_penalty") != 1
        and logits_process.RepetitionPenaltyLogitsProcessor(decoding.get("repetition_penalty")),
        decoding.get("no_repeat_ngram_size")
        and logits_process.NoRepeatNGramLogitsProcessor(decoding.get("no_repeat_ngram_size")),
    ]
    if decoding.get("do_sample"):
        wanted += [
            logits_process.TemperatureLogitsWarper(decoding.get("temperature")),
            decoding.get("top_k") and logits_process.TopKLogitsWarper(decoding.get("top_k")),
            decoding.get("top_p") < 1 and logits_process.TopPLogitsWarper(decoding.get("top_p")),
            decoding.get("min_p") and logits_process.MinPLogitsWarper(decoding.get("min_p")),
        ]
    return logits_process.LogitsProcessorList(filter(None, wanted))


def search(decoder: Any, features: torch.Tensor, decoding: Decoding) -> list[tuple[list[int], float]]:
    """Each image's words, and their mean log-probability. If no beam ends, the best unfinished one stands in."""
    images, beams, device = (
        len(features),
        1 if decoding.get("do_sample") else decoding.get("num_beams"),
        features.device,
    )
    state = first_state = tuple(part.repeat_interleave(beams, 0) for part in decoder.start(features))
    words, processors = torch.full((images * beams, 1), START, device=device), _processors(decoding)
    totals = torch.full((images, beams), -torch.inf, device=device)
    totals[:, 0] = 0
    best: list[tuple[list[int], float]] = [([], -torch.inf)] * images
    best_merit = torch.full((images,), -torch.inf, device=device)
    endings, first_rows = (
        torch.zeros(images, dtype=torch.long, device=device),
        torch.arange(images, device=device) * beams,
    )

    def consider(chosen: torch.Tensor, rows: torch.Tensor, sums: torch.Tensor, length: int) -> None:
        merit = sums / length ** decoding.get("length_penalty")
        for image in (chosen & (merit > best_merit)).nonzero()[:, 0].tolist():
            best[image], best_merit[image] = (
                (words[rows[image], 1:].tolist(), float(sums[image]) / length),
                merit[image],
            )

    for length in range(1, decoding.get("max_new_tokens") + 1):
        logits, state = decoder.step(words[:, -1], state)[:2]
        log_p = logits.float().log_softmax(-1)
        log_p[:, [START, UNKNOWN, *[END] * (length <= decoding.get("min_new_tokens"))]] = -torch.inf
        log_p = processors(words, log_p)
        if decoding.get("do_sample"):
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

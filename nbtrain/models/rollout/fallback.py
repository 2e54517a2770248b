"""Decode through transformers' `generate`, for a model whose cache is not just keys and values."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from nbtrain.models.rollout.sampling import Sampler
from nbtrain.training.tokens import padded

# The sampler must see the model's own logits, whatever its generation_config.json asks for.
_NEUTRAL = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "use_cache": True,
    **dict.fromkeys(("min_new_tokens", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "eos_token_id", "temperature", "top_k", "top_p")),
}


def decode_with_generate(model: Any, sampler: Sampler, check_cancelled: Callable[[], None]) -> None:
    rows = range(len(sampler.prompts))
    ids, mask = (
        torch.from_numpy(padded(values, 0, left=True)).to(model.device)
        for values in (list(sampler.prompts), [[1] * len(prompt) for prompt in sampler.prompts])
    )

    def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        check_cancelled()
        return torch.full_like(scores, -torch.inf).scatter_(1, sampler.extend(rows, scores)[:, None], 0)

    def over(*_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([sampler.is_over(row) for row in rows], device=ids.device)

    model.generate(
        input_ids=ids,
        attention_mask=mask,
        logits_processor=LogitsProcessorList([choose]),
        stopping_criteria=StoppingCriteriaList([over]),
        max_new_tokens=sampler.sampling.max_new_tokens,
        pad_token_id=0,
        **_NEUTRAL,
    )

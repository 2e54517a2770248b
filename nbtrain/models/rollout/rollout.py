"""Sample many replies: split them into batches, and decode each in the quickest way that the model takes."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from nbtrain.models.frozen import widened
from nbtrain.models.memory import CPU_CACHE_BYTES, GPU_CACHE_SHARE
from nbtrain.models.rollout.decoder import CapturedDecoder, Decoder, rounded_cache
from nbtrain.models.rollout.sampling import Sampled, Sampler, Sampling, Seed, Stop
from nbtrain.training.tokens import batches_by_tokens, padded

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
_MOST_ROWS = {"cuda": 256}
_MOST_ROWS_ELSEWHERE = 64
_FALLBACK_TOKENS = 8192
_TRIAL_PROMPTS = ([1, 2, 3, 4, 5], [1, 2, 6], [1, 2, 6])
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-2, 0.5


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


@dataclass(frozen=True)
class _Trial:
    refusal: str | None = None
    token_bytes: int = 0
    """Of one token's keys and values."""


_trials: WeakKeyDictionary[Any, _Trial] = WeakKeyDictionary()


class Rollout:
    def __init__(self, model: Any, recorder: Any = None) -> None:
        """With a `recorder`, steps are captured, and the cache keeps its memory from one call to the next."""
        self.model, self.recorder = model, recorder
        self.captured: CapturedDecoder | None = None
        self._captured_for: Hashable = None

    @property
    def refusal(self) -> str | None:
        """Say why this model has to go through `generate`, if it does."""
        return self._trial().refusal

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        seeds: Sequence[Seed] | None = None,
        stop: Stop | None = None,
        check_cancelled: Callable[[], None] = lambda: None,
    ) -> list[Sampled]:
        """Return a reply to each prompt. For several replies, repeat a prompt: it is still read once."""
        lengths = np.array([len(prompt) + sampling.max_new_tokens for prompt in prompts])
        is_own = bool(prompts) and not self.refusal and lengths.max() <= _longest_cached(self.model.config)
        tokens = self._cache_bytes() // self._trial().token_bytes if is_own else _FALLBACK_TOKENS
        batches = batches_by_tokens(lengths, tokens, _MOST_ROWS.get(self.model.device.type, _MOST_ROWS_ELSEWHERE))
        replies: dict[int, Sampled] = {}
        while batches:
            rows = batches.pop(0).tolist()
            sampler = Sampler([prompts[row] for row in rows], sampling, seeds and [seeds[row] for row in rows], stop)
            try:
                with widened(self.model), _exact_logits(self.model):
                    if is_own:
                        self._decoder(len(rows), int(lengths[rows[0]])).decode(sampler, check_cancelled)
                    else:
                        decode_with_generate(self.model, sampler, check_cancelled)
            except torch.OutOfMemoryError:
                if len(rows) == 1:
                    raise
                self.captured = None
                batches = [*np.array_split(rows, 2), *batches]
            else:
                replies.update(zip(rows, sampler.replies, strict=True))
        return [replies[row] for row in range(len(prompts))]

    def _decoder(self, rows: int, slots: int) -> Decoder:
        if self.recorder is None or (self.captured and self.captured.failure):
            # The slots set the strides, which are part of a shape too. A batch's rows vary little.
            return Decoder(
                self.model, rows, rounded_cache(rows, slots)[1] if self.model.device.type == "cuda" else slots
            )
        # A graph holds the weights' addresses and the precision in which it was captured.
        state = (
            torch.is_autocast_enabled(self.model.device.type),
            *map(torch.Tensor.data_ptr, self.model.parameters()),
        )
        kept = self.captured.cache if self.captured and state == self._captured_for else None
        if not kept or kept.rows < rows or kept.slots < slots:
            kept = self.captured = None  # Frees its memory first.
            self.captured = CapturedDecoder(self.model, *rounded_cache(rows, slots), self.recorder)
            self._captured_for = state
        assert self.captured
        return self.captured

    def _cache_bytes(self) -> int:
        """Size the cache by the device and not by what is free, so that a resumed run cuts the same batches."""
        device = self.model.device
        if device.type != "cuda":
            return CPU_CACHE_BYTES
        return int(torch.cuda.get_device_properties(device).total_memory * GPU_CACHE_SHARE)

    def _trial(self) -> _Trial:
        if self.model not in _trials:
            try:
                with _exact_logits(self.model):
                    _trials[self.model] = _try_cache(self.model)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Each family refuses in its own way.
                _trials[self.model] = _Trial(f"it raised {type(error).__name__} under our attention")
        return _trials[self.model]


@contextmanager
def _exact_logits(model: Any) -> Iterator[None]:
    """GPT-2's logits lie near -100, where bf16 steps by 0.5. Such probabilities would not be those that train."""
    head, kind = model.get_output_embeddings(), model.device.type
    if not torch.is_autocast_enabled(kind) or type(head) is not torch.nn.Linear or head.weight.dtype != torch.float32:
        yield
        return
    head.forward = torch.autocast(kind, enabled=False)(lambda hidden: torch.nn.Linear.forward(head, hidden.float()))
    try:
        yield
    finally:
        del head.forward


@torch.no_grad()
def _try_cache(model: Any) -> _Trial:
    """Decode a few tokens, and hold their probabilities to a plain pass."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if getattr(model, "_is_stateful", False) or kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        return _Trial("some of its layers keep a state of another kind than keys and values")
    sampler, decoder = Sampler(_TRIAL_PROMPTS, Sampling(2, (), do_sample=False), None), Decoder(model, 3, 7)
    decoder.decode(sampler)
    tensors = decoder.cache.tensors
    if len(tensors) < 2 * config.num_hidden_layers:
        return _Trial("its attention does not go through transformers' interface")
    ids = torch.tensor([_TRIAL_PROMPTS[-1] + sampler.replies[-1].tokens], device=model.device)
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, -3:-1]
    plain = logits.float().log_softmax(-1).gather(1, ids[0, -2:, None])[:, 0].tolist()
    tolerance = _FLOAT32_TOLERANCE if tensors[-1].dtype == torch.float32 else _HALF_TOLERANCE
    if not np.allclose(plain, sampler.replies[-1].log_p, rtol=0, atol=tolerance):
        return _Trial("its probabilities differed from a plain pass")
    return _Trial(token_bytes=sum(tensor[0, :, 0].numel() * tensor.element_size() for tensor in tensors))


def _longest_cached(config: Any) -> float:
    """Return the length beyond which attention comes in chunks, or every position is encoded anew."""
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
    return min(filter(None, (switch, getattr(config, "attention_chunk_size", None))), default=np.inf)

"""Decode a batch in our own cache of keys and values, which reads each prompt once and can be captured as a graph."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from nbtrain.models.rollout.sampling import Sampler
from nbtrain.training.fast_paths.graphs import Mismatch
from nbtrain.training.tokens import batches_by_tokens, padded

UNUSED = 1 << 30
"""The position of a slot that holds no token. No token sees a later position."""

_NAME = "nbtrain_rollout"
_active: ContextVar["Cache"] = ContextVar("cache")
_PROMPT_TOKENS_PER_PASS = 2048
_NARROWEST = 64
_TOLERANCE = 0.02


# The model is run without a cache of its own, under an attention function that stores the new keys and values here. So
# any family that goes through transformers' attention interface works, whatever its layers look like.
class Cache:
    def __init__(self, model: Any, rows: int, slots: int) -> None:
        self.model, self.rows, self.slots = model, rows, slots
        self.positions = torch.full((rows, slots), UNUSED, device=model.device)
        """Of the token that each slot holds or will hold. Masks follow from these alone."""
        self.tensors: list[torch.Tensor] = []
        """Each layer's keys, then its values: rows x heads x slots x width."""
        # transformers 5.0 lets a capped model run under sdpa, which ignores the cap.
        self._caps_scores = model.config._attn_implementation != "sdpa"

    @contextmanager
    def in_use(self) -> Iterator[None]:
        config = self.model.config.get_text_config()
        usual, token = config._attn_implementation, _active.set(self)
        config._attn_implementation = _NAME
        try:
            yield
        finally:
            config._attn_implementation = usual
            _active.reset(token)

    def forward(self, ids: torch.Tensor, first_row: int, slots: torch.Tensor, width: int) -> torch.Tensor:
        """Put these tokens into `slots`, let them attend to the first `width`, and return the last one's logits."""
        self._rows, self._slots, self._width, self._next = slice(first_row, first_row + len(ids)), slots, width, 0
        self._asking = self.positions[self._rows].index_select(1, slots)
        return self.model(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),  # With none, transformers would search the positions for packed rows.
            position_ids=self._asking.masked_fill(self._asking == UNUSED, 0),
            use_cache=False,
            logits_to_keep=1,
        ).logits[:, -1]

    def copy_rows(self, sources: list[int], targets: list[int], width: int) -> None:
        if targets:
            source, target = torch.tensor([sources, targets], device=self.positions.device)
            for tensor in self.tensors:
                used = tensor[:, :, :width]
                used.index_copy_(0, target, used.index_select(0, source))

    def mask(self, window: int | None) -> torch.Tensor:
        distance = self._asking[:, None, :, None] - self.positions[self._rows, None, None, : self._width]
        return (distance >= 0) & (distance < window) if window else distance >= 0

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, given: dict[str, Any]
    ) -> torch.Tensor:
        if any(given.get(name) is not None for name in ("s_aux", "position_bias")) or mask.dtype != torch.bool:
            raise NotImplementedError("its attention has sinks or a bias")
        keys, values = (self._stored(new.to(value.dtype)) for new in (key, value))
        rows, heads, length, width = query.shape
        # The heads that share keys become further queries of one head, so that no key is copied.
        query = query.to(value.dtype).reshape(rows, key.shape[1], -1, width)
        mask = mask if length == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
        scale = given.get("scaling") or width**-0.5
        if self._caps_scores and (cap := given.get("softcap")):
            scores = (query @ keys.mT * (scale / cap)).tanh() * cap
            result = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
        else:
            result = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return result.reshape(rows, heads, length, -1).transpose(1, 2).contiguous()

    def _stored(self, new: torch.Tensor) -> torch.Tensor:
        if self._next == len(self.tensors):
            self.tensors.append(new.new_zeros(self.rows, new.shape[1], self.slots, new.shape[3]))
        tensor = self.tensors[self._next][self._rows]
        self._next += 1
        return tensor.index_copy_(2, self._slots, new)[:, :, : self._width]


def _attention(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **given: Any) -> tuple[Any, None]:
    return _active.get().attend(query, key, value, attention_mask, given), None


def _mask(local_size: int | None = None, **_: Any) -> torch.Tensor:
    """A model asks once for each kind of layer, and names the window of those that have one."""
    return _active.get().mask(local_size)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def rounded_cache(rows: int, slots: int) -> tuple[int, int]:
    return power_of_two(rows), -(-slots // _NARROWEST) * _NARROWEST


class Decoder:
    def __init__(self, model: Any, rows: int, slots: int) -> None:
        self.cache = Cache(model, rows, slots)

    def decode(self, sampler: Sampler, check_cancelled: Callable[[], None] = lambda: None) -> None:
        """Decode until every reply is over. Row n of the cache holds reply `live[n]`."""
        with self.cache.in_use():
            live, logits = self._read_prompts(sampler.prompts, sampler.sampling.max_new_tokens)
            for slot in range(max(map(len, sampler.prompts)), self.cache.slots):
                check_cancelled()
                tokens = sampler.extend(live, logits)
                going = [row for row, reply in enumerate(live) if not sampler.is_over(reply)]
                if not going:
                    return
                if len(going) < len(live):
                    order = self._close_gaps(going, slot)
                    live, tokens = [live[row] for row in order], tokens[order]
                logits = self.step(tokens, slot)

    def step(self, tokens: torch.Tensor, slot: int) -> torch.Tensor:
        rows, width = self.rounded_step(len(tokens), slot) if tokens.is_cuda else (len(tokens), slot + 1)
        ids = torch.nn.functional.pad(tokens, (0, rows - len(tokens)))[:, None]
        return self.cache.forward(ids, 0, torch.tensor([slot], device=tokens.device), width)[: len(tokens)]

    def rounded_step(self, rows: int, slot: int) -> tuple[int, int]:
        """Return the rows and slots that a step covers on a GPU, where each new shape costs a plan or a graph."""
        width = max(power_of_two(slot + 1), _NARROWEST)
        return min(power_of_two(rows), self.cache.rows), min(width, self.cache.slots)

    def _read_prompts(self, prompts: Sequence[list[int]], new: int) -> tuple[list[int], torch.Tensor]:
        """The opening that all share takes the first slots, and each prompt's rest ends where the longest does."""
        cache, device = self.cache, self.cache.positions.device
        first_reply = {tuple(prompt): reply for reply, prompt in reversed(list(enumerate(prompts)))}
        distinct = sorted(first_reply, key=len, reverse=True)
        row_of, count, end = {prompt: row for row, prompt in enumerate(distinct)}, len(distinct), len(distinct[0])
        live = [first_reply[prompt] for prompt in distinct]
        live += [reply for reply, prompt in enumerate(prompts) if reply != first_reply[tuple(prompt)]]
        shared = len(commonprefix([prompt[:-1] for prompt in distinct])) if count > 1 else 0  # noqa: RUF071

        positions = np.full((cache.rows, cache.slots), UNUSED)
        positions[:, :shared] = np.arange(shared)
        for row, reply in enumerate(live):
            length = len(prompts[reply])
            positions[row, end - length + shared : end + new] = np.arange(shared, length + new)
        cache.positions.copy_(torch.from_numpy(positions))

        def read(rows: list[Any], first_row: int, until: int) -> torch.Tensor:
            ids = torch.from_numpy(padded(rows, 0, left=True)).to(device)
            return cache.forward(ids, first_row, torch.arange(until - ids.shape[1], until, device=device), until)

        if shared:
            read([distinct[0][:shared]], 0, shared)
            cache.copy_rows([0] * (count - 1), list(range(1, count)), shared)
        passes = batches_by_tokens(np.array([len(prompt) - shared for prompt in distinct]), _PROMPT_TOKENS_PER_PASS)
        logits = torch.cat([read([distinct[row][shared:] for row in rows], int(rows[0]), end) for rows in passes])
        sources = [row_of[tuple(prompts[reply])] for reply in live]
        cache.copy_rows(sources[count:], list(range(count, len(live))), end)
        return live, logits[sources]

    def _close_gaps(self, going: list[int], width: int) -> list[int]:
        """Move the last rows into those that fell free. Returns where each row now in use came from."""
        gaps = sorted(set(range(len(going))) - set(going))
        moved = going[len(going) - len(gaps) :]
        self.cache.copy_rows(moved, gaps, width)
        self.cache.positions[gaps] = self.cache.positions[moved]
        origins = dict(zip(gaps, moved, strict=True))
        return [origins.get(row, row) for row in range(len(going))]


class CapturedDecoder(Decoder):
    """Keeps a graph for each number of rows and of slots, both rounded up to a power of two."""

    def __init__(self, model: Any, rows: int, slots: int, recorder: Any) -> None:
        """`recorder` is as `graphs.CudaRecorder`."""
        super().__init__(model, rows, slots)
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}
        self.failure: Exception | None = None
        """Why the plain step has taken over, if it has."""
        self._recorder = recorder
        self._tokens = torch.zeros((rows, 1), dtype=torch.long, device=model.device)
        self._slot = torch.zeros(1, dtype=torch.long, device=model.device)
        self._logits = torch.zeros((rows, model.get_output_embeddings().out_features), device=model.device)

    def step(self, tokens: torch.Tensor, slot: int) -> torch.Tensor:
        if self.failure:
            return super().step(tokens, slot)
        self._tokens[: len(tokens), 0] = tokens
        self._slot.fill_(slot)
        shape = self.rounded_step(len(tokens), slot)
        if shape not in self.graphs:
            try:
                self.graphs[shape] = self._capture(*shape)
            except Exception as error:  # Whatever it was, the plain step can still do the work.
                self.failure = error
                self.graphs.clear()
                return super().step(tokens, slot)
        self.graphs[shape]()
        return self._logits[: len(tokens)]

    def _capture(self, rows: int, width: int) -> Callable[[], None]:
        """A step writes the same keys each time that it runs, so it can be tried freely."""
        logits, kind = self._logits[:rows], self._logits.device.type

        def work() -> None:
            # Autocast's cache would hand the graph copies of the weights as they are now.
            with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
                logits.copy_(self.cache.forward(self._tokens[:rows], 0, self._slot, width))

        with self._recorder.warming_up():
            work()
        expected = logits.clone()
        replay: Callable[[], None] = self._recorder.record(work)
        logits.zero_()
        replay()
        if not (logits - expected).norm() <= _TOLERANCE * expected.norm():
            raise Mismatch("its logits differed from the plain step's")
        return replay

"""Text generation: in batches, or streamed with probabilities.

Batches go through our rollout where it has the settings, and all else through transformers' own `generate`.
"""

import queue
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.models.frozen import widened
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampling
from nbtrain.models.tokenizers import length_limit
from nbtrain.training.tokens import padded

DEFAULT_NEW_TOKENS = 50
_BATCH_SEQUENCES = 16
_TOP_TOKENS = 20
_TAIL_GROUPS = 60
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_WITHOUT_EFFECT = ("bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "transformers_version")
_MOST_TRIES = 8


def checked_settings(decoding: Mapping[str, Any]) -> dict[str, Any]:
    known = [name for name in vars(GenerationConfig()) if not name.startswith("_")] + ["seed"]
    for name in decoding:
        if name not in known:
            raise InputError(f"{name} is not a decoding setting.{did_you_mean(name, known)}")
    settings = {name: value for name, value in decoding.items() if value is not None}
    for name, value in settings.items():
        if isinstance(value, int) and name.endswith(("temperature", "_penalty", "_p")):
            settings[name] = float(value)  # transformers refuses temperature=2.
    if "max_length" not in settings:
        settings.setdefault("max_new_tokens", DEFAULT_NEW_TOKENS)
    return settings


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Sample from this seed, or from a new one, and leave the process's random state as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed) if seed is not None else torch.seed()
        yield


def _as_sampling(given: Mapping[str, Any], effective: Mapping[str, Any], seed: int | None) -> Sampling | None:
    """None for what only `generate` does. That includes refusing bad values, and sampling what a seed gives there."""
    unset = GenerationConfig().to_dict()
    settings = {name: value for name, value in effective.items() if value is not None and value != unset.get(name)}
    others = settings.keys() - {*_SAMPLING, *_WITHOUT_EFFECT, "eos_token_id", "num_return_sequences"}
    if "max_length" in given or any(
        settings[name] not in (False, 1 if name == "num_beams" else 0)
        for name in others - {"max_new_tokens", "max_length", "_from_model_config"}
    ):
        return None
    ends, each = settings.get("eos_token_id", []), settings.get("num_return_sequences", 1)
    chosen: dict[str, Any] = {"do_sample": False, "top_k": 50}
    chosen |= {name: settings[name] for name in _SAMPLING if name in settings}
    chosen |= {} if chosen["do_sample"] else {"temperature": 1.0}
    sampling = Sampling(settings["max_new_tokens"], ends if isinstance(ends, list) else [ends], **chosen)
    counts = (sampling.max_new_tokens, each, sampling.top_k)
    shares = (sampling.temperature, sampling.repetition_penalty, sampling.top_p, sampling.min_p)
    if not all(isinstance(count, int) for count in counts) or not all(isinstance(share, float) for share in shares):
        return None
    in_range = min(counts[:2] + shares[:3]) > 0 <= min(sampling.top_k, sampling.min_p) and max(shares[2:]) <= 1
    return sampling if in_range and (seed is None if sampling.do_sample else each == 1) else None


class Generator:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        check_cancelled: Callable[[], None] = lambda: None,
        stop_text: str | None = None,
    ) -> None:
        """A sequence ends once it holds `stop_text`."""
        self.stop_text = stop_text
        self.model, self.tokenizer, self.check_cancelled = model, tokenizer, check_cancelled

    def encode(self, prompt: str) -> list[int]:
        ids = self.tokenizer(prompt, verbose=False)["input_ids"]
        return ids or [
            self.tokenizer.eos_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        ]

    def continuations(self, prompts: Sequence[list[int]], decoding: Mapping[str, Any]) -> list[list[str]]:
        """For each prompt, the text of each returned sequence."""
        settings = checked_settings(decoding)
        seed = settings.pop("seed", None)
        effective = self.model.generation_config.to_dict() | settings
        if sampling := _as_sampling(settings, effective, seed):
            return self._rolled_out(prompts, sampling, effective.get("num_return_sequences") or 1)
        # These settings count or search the padding too, and a seeded sample must not depend on its neighbours.
        alone = (
            "max_length" in settings
            or effective.get("min_length")
            or effective.get("no_repeat_ngram_size")
            or effective.get("repetition_penalty") not in (None, 1.0)
            or (seed is not None and effective.get("do_sample"))
        )
        width = max(settings.get("num_beams", 1), settings.get("num_return_sequences", 1))
        size = 1 if alone else max(_BATCH_SEQUENCES // width, 1)
        texts: list[list[str]] = []
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            with seeded(seed, self.model.device):
                rows = self.new_tokens(batch, settings)
            each = len(rows) // len(batch)
            for number, prompt in enumerate(batch):
                texts.append([self.text_after(prompt, row) for row in rows[number * each : (number + 1) * each]])
        return texts

    def _rolled_out(self, prompts: Sequence[list[int]], sampling: Sampling, each: int) -> list[list[str]]:
        self._require_room(max(map(len, prompts), default=0), sampling.max_new_tokens)
        repeated, fresh = [prompt for prompt in prompts for _ in range(each)], secrets.randbits(64)
        seeds = [(fresh, row) for row in range(len(repeated))]
        replies = Rollout(self.model).sample(repeated, sampling, seeds, self.holds_stop_text, self.check_cancelled)
        texts = [self.text_after(prompt, reply.tokens) for prompt, reply in zip(repeated, replies, strict=True)]
        return [texts[start : start + each] for start in range(0, len(texts), each)]

    def holds_stop_text(self, new: list[int]) -> bool:
        return bool(self.stop_text and self.stop_text in self.tokenizer.decode(new[-len(self.stop_text.encode()) :]))

    def _require_room(self, longest: int, new: int) -> None:
        if longest + new > (limit := length_limit(self.model.config, self.tokenizer)):
            raise InputError(
                f"The prompt has {longest:,} tokens and max_new_tokens is {new:,}, but the model takes "
                f"{limit:,} in all. Shorten the prompt or lower max_new_tokens."
            )

    @torch.no_grad()
    def new_tokens(
        self, prompts: Sequence[list[int]], settings: Mapping[str, Any], watcher: Any = None
    ) -> list[list[int]]:
        """Each returned sequence's new tokens, through its first end-of-text token."""
        ids = torch.from_numpy(padded(list(prompts), self.tokenizer.pad_token_id, left=True)).to(self.model.device)
        mask = torch.from_numpy(padded([[1] * len(prompt) for prompt in prompts], 0, left=True)).to(ids.device)
        self._require_room(ids.shape[1], settings.get("max_new_tokens", 1))
        fixed = {"pad_token_id": self.tokenizer.pad_token_id, "use_cache": True}
        try:
            with widened(self.model):
                output = self.model.generate(
                    input_ids=ids,
                    attention_mask=mask,
                    tokenizer=self.tokenizer,
                    logits_processor=LogitsProcessorList([watcher] if watcher else []),
                    stopping_criteria=StoppingCriteriaList([_EachToken(self, ids.shape[1], watcher)]),
                    **fixed | dict(settings) | {"return_dict_in_generate": False},
                )
        except (ValueError, TypeError) as error:
            raise InputError(f"These decoding settings do not work: {error}") from error
        ends = settings.get("eos_token_id", self.model.generation_config.eos_token_id)
        ends = set(ends if isinstance(ends, list) else [ends])
        rows = output[:, ids.shape[1] :].tolist()
        return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]

    def text_after(self, prompt: list[int], new: list[int]) -> str:
        """Decoded with the prompt's end, since some tokenizers drop a leading space."""
        before, whole = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (prompt[-4:], prompt[-4:] + new)
        )
        return str(
            whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(new, skip_special_tokens=True)
        )

    def stream(self, prompt: list[int], decoding: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yields {"sequence", "token"} as tokens are chosen or, in a beam search, {"draft"} and then the tokens."""
        settings = checked_settings(decoding)
        seed = settings.pop("seed", None)
        updates: queue.Queue[Any] = queue.Queue()
        watcher = _Watcher(self, prompt, updates.put, beams=settings.get("num_beams", 1) > 1)

        def work() -> None:
            try:
                with seeded(seed, self.model.device):
                    updates.put(self.new_tokens([prompt], settings, watcher))
            except BaseException as error:
                updates.put(error)

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        try:
            while isinstance(update := updates.get(), dict):
                yield update
        finally:
            watcher.abandoned = True
            worker.join()
        if isinstance(update, BaseException):
            raise update
        for number, row in enumerate(update if watcher.beams else []):
            with torch.no_grad():
                ids = torch.tensor([prompt + row], device=self.model.device)
                logits = self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, len(prompt) - 1 :]
            for count in range(len(row)):
                yield {"sequence": number, "token": self.describe_token(prompt, row[: count + 1], logits[count])}

    def stream_replies(
        self, prompt: list[int], decoding: Mapping[str, Any], tidy: Callable[[str], str]
    ) -> Iterator[dict[str, Any]]:
        """As `stream`, and then {"replies"}: the texts as a chat is to keep them.

        Several replies are there to be chosen from, so while they are all the same, {"again"} starts them over.
        """
        seed, made = decoding.get("seed"), 0
        for attempt in range(_MOST_TRIES if decoding.get("do_sample") else 1):
            if attempt:
                yield {"again": made}
            said: dict[int, str] = {}
            for update in self.stream(prompt, {**decoding, "seed": None if seed is None else seed + attempt}):
                if "token" in update:
                    said[update["sequence"]] = said.get(update["sequence"], "") + update["token"]["text"]
                yield update
            replies = [tidy(said[number]) for number in sorted(said)]
            made += len(replies)
            if len(replies) == 1 or len(set(replies)) > 1:
                yield {"replies": replies}
                return
        yield {"replies": replies, "alike": made}

    def describe_token(self, prompt: list[int], new: list[int], logits: torch.Tensor) -> dict[str, Any]:
        """The last of `new`, with enough of its distribution for a browser to redo temperature, top-k and top-p."""
        log_p, ids = logits.float().log_softmax(-1).sort(descending=True)
        possible = int(log_p.isfinite().sum())
        top = min(_TOP_TOKENS, possible)
        # The tail travels as groups of neighbouring ranks that grow geometrically: [tokens, mean log-probability].
        edges = sorted({round(top * (possible / top) ** (group / _TAIL_GROUPS)) for group in range(_TAIL_GROUPS + 1)})
        tail = [
            [end - start, round(float(log_p[start:end].logsumexp(0) - torch.tensor(end - start).log()), 3)]
            for start, end in pairwise(edges)
        ]
        # A character may span several tokens. It is shown with the last of them.
        before, after = (self.text_after(prompt, part).rstrip("\ufffd") for part in (new[:-1], new))
        return {
            "text": after[len(before) :],
            "piece": self.tokenizer.decode(new[-1:]),
            "p": float(logits.float().softmax(-1)[new[-1]]),
            "top": [
                [self.tokenizer.decode([token]), round(value, 3)]
                for token, value in zip(ids[:top].tolist(), log_p[:top].tolist(), strict=True)
            ],
            "tail": tail,
        }


class _Watcher(LogitsProcessor):
    """Sees the scores after the penalties, and before temperature, top-k and top-p."""

    def __init__(self, generator: Generator, prompt: list[int], send: Callable[[Any], None], *, beams: bool) -> None:
        self._generator, self._prompt, self._send = generator, prompt, send
        self.beams, self.abandoned = beams, False
        self._ended: set[int] = set()

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._scores = scores.clone()
        return scores

    def chosen(self, input_ids: torch.Tensor) -> None:
        rows = input_ids[:, len(self._prompt) :].tolist()
        if self.beams:
            self._send({"draft": self._generator.text_after(self._prompt, rows[0])})
            return
        ends = self._generator.model.generation_config.eos_token_id
        for number, row in enumerate(rows):
            if number not in self._ended:
                self._send(
                    {
                        "sequence": number,
                        "token": self._generator.describe_token(self._prompt, row, self._scores[number]),
                    }
                )
            if row[-1] in (ends if isinstance(ends, list) else [ends]):
                self._ended.add(number)


class _EachToken(StoppingCriteria):
    def __init__(self, generator: Generator, prompt_length: int, watcher: _Watcher | None) -> None:
        self._generator, self._prompt_length, self._watcher = generator, prompt_length, watcher

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        generator = self._generator
        generator.check_cancelled()
        if self._watcher:
            self._watcher.chosen(input_ids)
        ended = [bool(self._watcher and self._watcher.abandoned)] * len(input_ids)
        if generator.stop_text and not ended[0]:
            ended = [generator.holds_stop_text(new) for new in input_ids[:, self._prompt_length :].tolist()]
        return torch.tensor(ended, device=input_ids.device)

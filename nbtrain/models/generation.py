"""Text generation: in batches, or streamed with probabilities.

Batches go through our rollout where it has the settings, and all else through transformers' own `generate`.
"""

import queue
import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.options import Integer, Number, OptionType, Switch
from nbtrain.models.frozen import widened
from nbtrain.models.rollout.rollout import Rollout
from nbtrain.models.rollout.sampling import Sampling
from nbtrain.models.tokenizers import length_limit
from nbtrain.training.tokens import padded

DEFAULT_NEW_TOKENS = 50
SAMPLING = ("temperature", "top_k", "top_p", "min_p")
"""These act only with do_sample."""
_KINDS: dict[str, OptionType] = {
    "do_sample": Switch(),
    "length_penalty": Number(),
    **dict.fromkeys(("num_beams", "max_new_tokens", "num_return_sequences"), Integer()),
    **dict.fromkeys(("temperature", "repetition_penalty"), Number(above=0)),
    **dict.fromkeys(("top_p", "min_p"), Number(min=0, max=1)),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size", "min_new_tokens"), Integer(min=0)),
    "seed": Integer(min=0, max=2**53),
}
_BATCH_SEQUENCES = 16
_TOP_TOKENS = 20
_TAIL_GROUPS = 60
_WITHOUT_EFFECT = (
    *("bos_token_id", "pad_token_id", "use_cache", "cache_implementation"),
    *("max_length", "transformers_version", "_from_model_config"),
)
_MOST_TRIES = 8


@dataclass(frozen=True)
class Decoding:
    """Settings under the names that transformers' `generate` gives them. The model decides any that is absent."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int | None = None

    @classmethod
    def checked(cls, given: Mapping[str, Any], known: Collection[str] | None = None) -> "Decoding":
        """Check what a user gave. `known` are the settings of a decoder that has fewer than transformers."""
        names = [*(known or _settings_of_transformers()), "seed"]
        settings = {}
        for name, value in given.items():
            if name not in names:
                choices = f" They are {listing(names, 20)}." if known else ""
                raise InputError(f"{name} is not a decoding setting.{did_you_mean(name, names)}{choices}")
            if value is not None:
                settings[name] = _converted(name, value, is_greedy=not given.get("do_sample"))
        seed = settings.pop("seed", None)
        return cls(settings, seed)

    def with_defaults(self, **defaults: Any) -> "Decoding":
        """Fill in what was not given. A max_length that was given stands in for max_new_tokens."""
        if self.settings.get("max_length"):
            defaults = {name: None if name == "max_new_tokens" else value for name, value in defaults.items()}
        return Decoding({**defaults, **self.settings}, self.seed)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.settings.get(name)
        return default if value is None else value

    @property
    def width(self) -> int:
        """Return how many sequences are decoded for each input."""
        return int(max(self.get("num_beams", 1), self.get("num_return_sequences", 1)))


def _converted(name: str, value: Any, *, is_greedy: bool) -> Any:
    if name == "temperature" and value == 0 and is_greedy:  # Chat services ask for greedy decoding so.
        return 1.0
    try:
        return _KINDS[name].convert(value) if name in _KINDS else value
    except ValueError as error:
        raise InputError(f"{name} {error}") from None


def _settings_of_transformers() -> list[str]:
    from transformers import GenerationConfig

    return [name for name in vars(GenerationConfig()) if not name.startswith("_")]


@torch.no_grad()
def generate(
    model: Any,
    inputs: Mapping[str, Any],
    decoding: Decoding,
    *,
    start: int,
    end_ids: Collection[int],
    after_token: Callable[[torch.Tensor], Sequence[bool] | None] = lambda ids: None,
) -> list[list[int]]:
    """Call transformers' `generate`, and return each sequence from place `start` through its first end token.

    `after_token` sees the sequences so far. It may raise, or say which of them are over.
    """
    settings = {"use_cache": True, **decoding.settings, "return_dict_in_generate": False}
    try:
        with widened(model):
            output = model.generate(**inputs, **settings, stopping_criteria=StoppingCriteriaList([_Asked(after_token)]))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"These decoding settings do not work: {error}") from error
    return [_through_end(row, end_ids) for row in output[:, start:].tolist()]


def _through_end(tokens: list[int], end_ids: Collection[int]) -> list[int]:
    end = next((place + 1 for place, token in enumerate(tokens) if token in end_ids), None)
    return tokens[:end]


def _as_list(ids: int | list[int] | None) -> list[int]:
    return ids if isinstance(ids, list) else [] if ids is None else [ids]


class _Asked(StoppingCriteria):
    def __init__(self, ask: Callable[[torch.Tensor], Sequence[bool] | None]) -> None:
        self._ask = ask

    def __call__(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor(self._ask(input_ids) or [False] * len(input_ids), device=input_ids.device)


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Sample from this seed, or from a new one, and leave the process's random state as it was."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(seed) if seed is not None else torch.seed()
        yield


def _as_sampling(decoding: Decoding, effective: Mapping[str, Any]) -> Sampling | None:
    """Return the settings as our rollout takes them, or None if they ask for what only `generate` does."""
    unset = GenerationConfig().to_dict()
    settings = {name: value for name, value in effective.items() if value is not None and value != unset.get(name)}
    own = {name: settings.pop(name) for name in ("do_sample", *SAMPLING, "repetition_penalty") if name in settings}
    is_sampled, each = own.get("do_sample", False), settings.pop("num_return_sequences", 1)
    if decoding.get("max_length") or settings.pop("num_beams", 1) > 1 or (each > 1 and not is_sampled):
        return None
    new, ends = settings.pop("max_new_tokens"), _as_list(settings.pop("eos_token_id", None))
    if any(value for name, value in settings.items() if name not in _WITHOUT_EFFECT):
        return None
    # transformers keeps the 50 likeliest tokens unless it is told otherwise.
    chosen: dict[str, Any] = {"do_sample": False, "top_k": 50} | own | ({} if is_sampled else {"temperature": 1.0})
    return Sampling(new, ends, **chosen)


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

    def continuations(self, prompts: Sequence[list[int]], given: Mapping[str, Any]) -> list[list[str]]:
        """Return, for each prompt, the text of each sequence that was asked for."""
        decoding = Decoding.checked(given).with_defaults(max_new_tokens=DEFAULT_NEW_TOKENS)
        effective = self.model.generation_config.to_dict() | dict(decoding.settings)
        sampling, each = _as_sampling(decoding, effective), effective.get("num_return_sequences") or 1
        # A seeded sample must not depend on its neighbours, and some settings would count or search their padding.
        is_seeded = decoding.seed is not None and effective.get("do_sample")
        sees_padding = (
            decoding.get("max_length")
            or effective.get("min_length")
            or effective.get("no_repeat_ngram_size")
            or effective.get("repetition_penalty") not in (None, 1.0)
        )
        if is_seeded or (sees_padding and not sampling):
            size = 1
        else:
            size = max(len(prompts) if sampling else _BATCH_SEQUENCES // decoding.width, 1)
        texts = []
        for start in range(0, len(prompts), size):
            batch = prompts[start : start + size]
            repeated = [prompt for prompt in batch for _ in range(each)]
            with seeded(decoding.seed, self.model.device):
                rows = self._rolled_out(repeated, sampling, is_seeded) if sampling else self.new_tokens(batch, decoding)
            texts += [self.text_after(prompt, row) for prompt, row in zip(repeated, rows, strict=True)]
        return [texts[start : start + each] for start in range(0, len(texts), each)]

    def _rolled_out(self, prompts: Sequence[list[int]], sampling: Sampling, is_seeded: bool) -> list[list[int]]:
        """Decode in our own rollout. With a seed it draws as `generate` does, so it writes what `stream` shows."""
        self._require_room(max(map(len, prompts)), sampling.max_new_tokens)
        fresh = secrets.randbits(64)
        seeds = None if is_seeded else [(fresh, row) for row in range(len(prompts))]
        replies = Rollout(self.model).sample(prompts, sampling, seeds, self.holds_stop_text, self.check_cancelled)
        return [reply.tokens for reply in replies]

    def holds_stop_text(self, new: list[int]) -> bool:
        return bool(self.stop_text and self.stop_text in self.tokenizer.decode(new[-len(self.stop_text.encode()) :]))

    def _require_room(self, longest: int, new: int) -> None:
        if longest + new > (limit := length_limit(self.model.config, self.tokenizer)):
            raise InputError(
                f"The prompt has {longest:,} tokens and max_new_tokens is {new:,}, but the model takes "
                f"{limit:,} in all. Shorten the prompt or lower max_new_tokens."
            )

    def new_tokens(
        self, prompts: Sequence[list[int]], decoding: Decoding, watcher: "_Watcher | None" = None
    ) -> list[list[int]]:
        """Return the new tokens of each sequence that transformers decodes."""
        ids = torch.from_numpy(padded(list(prompts), self.tokenizer.pad_token_id, left=True)).to(self.model.device)
        mask = torch.from_numpy(padded([[1] * len(prompt) for prompt in prompts], 0, left=True)).to(ids.device)
        start = ids.shape[1]
        self._require_room(start, decoding.get("max_new_tokens", 1))

        def after_token(so_far: torch.Tensor) -> list[bool]:
            self.check_cancelled()
            if watcher:
                watcher.chosen(so_far)
                if watcher.abandoned:
                    return [True] * len(so_far)
            return [self.holds_stop_text(new) for new in so_far[:, start:].tolist()] if self.stop_text else []

        inputs = {
            "input_ids": ids,
            "attention_mask": mask,
            "tokenizer": self.tokenizer,
            "logits_processor": LogitsProcessorList([watcher] if watcher else []),
        }
        ends = _as_list(decoding.get("eos_token_id", self.model.generation_config.eos_token_id))
        decoding = decoding.with_defaults(pad_token_id=self.tokenizer.pad_token_id)
        return generate(self.model, inputs, decoding, start=start, end_ids=ends, after_token=after_token)

    def text_after(self, prompt: list[int], new: list[int]) -> str:
        """Decode the tokens with the prompt's end, since some tokenizers drop a leading space."""
        before, whole = (
            self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (prompt[-4:], prompt[-4:] + new)
        )
        return str(
            whole[len(before) :] if whole.startswith(before) else self.tokenizer.decode(new, skip_special_tokens=True)
        )

    def stream(self, prompt: list[int], given: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield {"sequence", "token"} as tokens are chosen or, in a beam search, {"draft"} and then the tokens."""
        decoding = Decoding.checked(given).with_defaults(max_new_tokens=DEFAULT_NEW_TOKENS)
        updates: queue.Queue[Any] = queue.Queue()
        watcher = _Watcher(self, prompt, updates.put, beams=decoding.get("num_beams", 1) > 1)

        def work() -> None:
            try:
                with seeded(decoding.seed, self.model.device):
                    updates.put(self.new_tokens([prompt], decoding, watcher))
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
        """Yield what `stream` does, and then {"replies"}: the texts as a chat is to keep them.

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
        """Describe the last of `new`, so that a browser can redo temperature, top-k and top-p."""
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
            if row[-1] in _as_list(ends):
                self._ended.add(number)

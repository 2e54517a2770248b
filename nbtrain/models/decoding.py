"""The settings of text generation, checked once for every kind of model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.option_types import Integer, Number, OptionType, Switch

DEFAULT_NEW_TOKENS = 50
SAMPLING = ("temperature", "top_k", "top_p", "min_p")
"""These act only with do_sample."""
_KINDS: dict[str, OptionType] = {
    "do_sample": Switch(),
    "length_penalty": Number(),
    **dict.fromkeys(("num_beams", "max_new_tokens", "num_return_sequences"), Integer()),
    **dict.fromkeys(("temperature", "repetition_penalty"), Number(above=0)),
    **dict.fromkeys(("top_p", "min_p"), Number(min=0, max=1)),
    **dict.fromkeys(("top_k", "no_repeat_ngram_size", "min_new_tokens", "seed"), Integer(min=0)),
}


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

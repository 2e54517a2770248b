"""How a variant is compressed, as in distill:1+prune:0.7+int8."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from nbtrain.core.errors import did_you_mean
from nbtrain.core.option_types import Names


@dataclass(frozen=True)
class Recipe:
    codes: tuple[int, int] | None = None
    """Codebooks, and vectors in each."""
    prune: float = 0.0
    int8: bool = False
    int4: bool = False
    distill: int = 0
    """The student's decoder layers."""
    trim: bool = False

    def __post_init__(self) -> None:
        if self.int8 and self.int4:
            raise ValueError("cannot have int8 and int4 in one variant. Separate variants with commas.")

    @property
    def recovers(self) -> bool:
        """Whether it trains."""
        return bool(self.codes or self.prune or self.int4 or self.distill)

    @classmethod
    def parse(cls, text: str) -> "Recipe":
        parts: dict[str, Any] = {}
        for part in text.lower().replace(" ", "").split("+"):
            # A dash stands for the colon in the names of stages and folders.
            method, _, setting = re.sub("^([a-z]+)-", r"\1:", part).partition(":")
            if method in parts:
                raise ValueError(f"{text} has {method} twice. Separate variants with commas.")
            if method not in _SETTINGS:
                raise ValueError(
                    f"has no method {method!r}.{did_you_mean(method, _SETTINGS)} "
                    "Write distill:1, trim, codes:32x16, prune:0.8, int8 or int4, with + to combine them."
                )
            parts[method] = _SETTINGS[method](setting)
        return cls(**parts)

    @property
    def name(self) -> str:
        codes = self.codes and f"codes:{self.codes[0]}x{self.codes[1]}"
        shape = (self.trim and "trim", self.distill and f"distill:{self.distill}")
        parts = (*shape, codes, self.prune and f"prune:{self.prune:g}", self.int8 and "int8", self.int4 and "int4")
        return "+".join(part for part in parts if part) or "base"


def _codes(setting: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,3})[x×*](\d{1,3})", setting)
    books, size = (int(match[1]), int(match[2])) if match else (0, 0)
    if not books or size not in (2, 4, 8, 16, 32, 64, 128, 256) or books * size > 8192:
        raise ValueError(
            f"codes:{setting} will not do. Write codebooks x vectors, as in codes:32x16. "
            "The second is a power of two up to 256, and their product is 8,192 at most."
        )
    return books, size


def _share(setting: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)(%?)", setting)
    share = float(match[1]) / (100 if match[2] else 1) if match else 0
    if not 0.001 <= share <= 0.999:
        raise ValueError(f"prune:{setting} will not do. Give the share of weights to remove, as in prune:0.8.")
    return float(f"{share:g}")


def _layers(setting: str) -> int:
    if not re.fullmatch(r"[1-9]\d?", setting):
        raise ValueError(f"distill:{setting} will not do. Give the student's decoder layers, as in distill:1.")
    return int(setting)


def _switch(method: str, setting: str) -> bool:
    if setting:
        raise ValueError(f"{method} takes no setting.")
    return True


_SETTINGS: dict[str, Callable[[str], Any]] = {"codes": _codes, "prune": _share, "distill": _layers}
_SETTINGS |= {method: partial(_switch, method) for method in ("int8", "int4", "trim")}


class Recipes(Names):
    def convert(self, value: Any) -> list[str]:
        texts = [text for text in super().convert(value) if text.strip().lower() not in ("none", "base", "")]
        return list(dict.fromkeys(Recipe.parse(text).name for text in texts))

    def suggestions(self) -> tuple[str, ...]:
        return ("distill:1", "trim", "codes:32x16", "codes:64x16", "prune:0.8", "int8", "int4", "none")

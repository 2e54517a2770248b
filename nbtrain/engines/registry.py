"""The engines by name. None is imported until it is asked for."""

from importlib import import_module
from typing import TYPE_CHECKING

from nbtrain.core.errors import InputError, listing

if TYPE_CHECKING:
    from nbtrain.engines.base import Engine

ENGINES = {
    "finetune": "nbtrain.engines.finetune.engine",
    "rlhf": "nbtrain.engines.rlhf.engine",
    "caption": "nbtrain.engines.caption.engine",
    "widedeep": "nbtrain.engines.widedeep.engine",
    "nmt_compress": "nbtrain.engines.nmt_compress.engine",
}
_registered: dict[str, "Engine"] = {}
"""The engines that users have added."""
PRELOADED = {
    "torch": (
        "nbtrain.engines.finetune.train",
        "nbtrain.engines.finetune.heads.language",
        "nbtrain.engines.rlhf.train.ppo",
        "nbtrain.engines.caption.train.lstm",
        "nbtrain.engines.nmt_compress.train.base",
        "transformers.models.bert.modeling_bert",
        "transformers.models.llama.modeling_llama",
        "sklearn.metrics",
        "peft",
    ),
    "tensorflow": ("nbtrain.engines.widedeep.step", "sklearn.metrics", "sklearn.linear_model"),
}
"""What a spare process imports for each framework's engines. None of it may start a thread pool or touch a device."""


def engine_names() -> list[str]:
    return [*ENGINES, *_registered]


def get_engine(name: str) -> "Engine":
    if name in _registered:
        return _registered[name]
    if name not in ENGINES:
        raise InputError(
            f"There is no engine {name} here, only {listing(engine_names())}. If it is your own, first run the code "
            "that registers it. Otherwise upgrade nbtrain."
        )
    engine: Engine = import_module(ENGINES[name]).ENGINE
    return engine


def add_engine(engine: "Engine") -> None:
    """Make a user's engine known to this process, in place of any earlier one of its name."""
    _registered[engine.name] = engine


def framework_of(name: str) -> str:
    """Return what an engine's workers import. A supervisor asks this without loading the engine."""
    return "tensorflow" if name == "widedeep" else "torch"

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
FRAMEWORKS = dict.fromkeys(ENGINES, "torch") | {"widedeep": "tensorflow"}
PRELOADED = {
    "torch": (
        "nbtrain.engines.finetune.train.stage",
        "nbtrain.engines.rlhf.train.ppo",
        "nbtrain.engines.caption.train.stage",
        "nbtrain.engines.nmt_compress.train.base",
        "transformers.models.bert.modeling_bert",
        "transformers.models.llama.modeling_llama",
        "sklearn.metrics",
        "peft",
    ),
    "tensorflow": ("nbtrain.engines.widedeep.train.step", "sklearn.metrics", "sklearn.linear_model"),
}
"""What a spare process imports for each framework's engines. None of it may start a thread pool or touch a device."""


def get_engine(name: str) -> "Engine":
    if name not in ENGINES:
        raise InputError(f"This version of nbtrain has no engine {name}, only {listing(ENGINES)}. Upgrade nbtrain.")
    engine: Engine = import_module(ENGINES[name]).ENGINE
    return engine

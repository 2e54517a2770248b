"""Train models from a notebook: one line, in the background, shown live."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nbtrain.core.errors import InputError, RunFailed

if TYPE_CHECKING:
    from nbtrain.api.functions import (
        caption,
        finetune,
        nmt_compress,
        open_model,
        open_run,
        playground,
        register_engine,
        rlhf,
        runs,
        widedeep,
    )
    from nbtrain.api.groups import compare, sweep
    from nbtrain.api.labelling import label
    from nbtrain.api.run import Run

__all__ = [
    "InputError",
    "Run",
    "RunFailed",
    "caption",
    "compare",
    "finetune",
    "label",
    "nmt_compress",
    "open_model",
    "open_run",
    "playground",
    "register_engine",
    "rlhf",
    "runs",
    "sweep",
    "widedeep",
]


def __getattr__(name: str) -> Any:
    # Supervisors and the Jupyter server import this package too, and should not pay for pandas.
    if name not in __all__:
        raise AttributeError(f"module 'nbtrain' has no attribute {name!r}")
    module = {"Run": "run", "compare": "groups", "sweep": "groups", "label": "labelling"}.get(name, "functions")
    return getattr(import_module(f"nbtrain.api.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Add the magics, as `%load_ext nbtrain` asks."""
    from nbtrain.magics.register import register

    register(shell)

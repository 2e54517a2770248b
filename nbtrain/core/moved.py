"""Keep importable the modules that a stored pickle or a user's script may name, after they have moved."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MODULES = {
    # What `load()` returns, and so what a user's `torch.save` names.
    "nbtrain.engines.caption.captioner": "nbtrain.engines.caption.model.captioner",
    "nbtrain.engines.caption.encoder": "nbtrain.engines.caption.model.encoder",
    "nbtrain.engines.caption.words": "nbtrain.engines.caption.data.words",
    "nbtrain.engines.nmt_compress.codes": "nbtrain.engines.nmt_compress.model.codes",
    "nbtrain.engines.nmt_compress.compact": "nbtrain.engines.nmt_compress.model.compact",
    "nbtrain.engines.widedeep.dense": "nbtrain.engines.widedeep.model.dense",
    # Inside a run, an opened model or a check's result, which a reward function may hold.
    "nbtrain.kernels_support.folder": "nbtrain.kernels_support.store.folder",
    "nbtrain.kernels_support.hosts": "nbtrain.kernels_support.serving.model_client",
    "nbtrain.engines.findings": "nbtrain.data.findings",
    # A job that is waiting in Slurm's queue, and a stage that is run from a script.
    "nbtrain.kernels_support.slurm": "nbtrain.kernels_support.execution.slurm",
    "nbtrain.engines.context": "nbtrain.training.context",
}
_NAMES = {"HostedModel": "ServedModel"}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(fullname, self) if fullname in _MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        present = import_module(_MODULES[module.__name__])

        def attribute(name: str) -> Any:
            return getattr(present, _NAMES.get(name, name))

        vars(module)["__getattr__"] = attribute


def keep_old_names() -> None:
    sys.meta_path.append(_Finder())

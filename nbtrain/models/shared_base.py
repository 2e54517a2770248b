"""One copy of a base's weights under several models that predict, such as a LoRA run's model and its `base`."""

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from nbtrain.models.frozen import is_quantised

Loaded = tuple[Any, list[str]]
"""A model, and the names of its weights that no file provided."""
_SET_BY_LOADING = ("dtype", "quantization_config")


class SharedBase:
    active: ContextVar["SharedBase | None"] = ContextVar("shared_base", default=None)

    def __init__(self) -> None:
        self._kept: dict[Hashable, Loaded] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Let the models that are loaded meanwhile rest on this base."""
        token = self.active.set(self)
        try:
            yield
        finally:
            self.active.reset(token)

    def model(self, key: Hashable, config: Any, load: Callable[[], Loaded]) -> Loaded:
        """Return a model with modules and settings of its own. Its weights must not be changed in place."""
        if key not in self._kept:
            self._kept.clear()
            self._kept[key] = load()
        original, new_weights = self._kept[key]
        copies = {id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in original.parameters()}
        for layer in filter(is_quantised, original.modules()):
            parts = (layer.weight, getattr(layer, "quant_state", None), getattr(layer, "state", None))
            copies |= {id(part): part for part in parts if part is not None}
        model = copy.deepcopy(original, copies)
        for name, value in vars(config).items():
            if not name.startswith("_") and name not in (*_SET_BY_LOADING, *config.sub_configs):
                setattr(model.config, name, value)
        return model, new_weights

"""What the options change in a model for as long as it trains."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
import transformers
from torch import nn

from nbtrain.core.errors import InputError
from nbtrain.training.context import Context
from nbtrain.training.torch_options import TorchOptions


def pretrained_parts(module: nn.Module) -> list[Any]:
    """Return the outermost transformers models in it."""
    if isinstance(module, transformers.PreTrainedModel):
        return [module]
    return [part for child in module.children() for part in pretrained_parts(child)]


class ModelSetup:
    def __init__(self, model: nn.Module, options: TorchOptions, context: Context) -> None:
        self._model, self._options, self._context = model, options, context
        self._parts = pretrained_parts(model)
        wanted = options.tuning.saves_use_cache
        self._saved_use_cache = [
            (config, config.use_cache if wanted is None else wanted)
            for part in self._parts
            if hasattr(config := part.config.get_text_config(), "use_cache")
        ]
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        tuning = self._options.tuning
        seed = transformers.enable_full_determinism if tuning.deterministic else transformers.set_seed
        seed(self._options.seed)
        level = tuning.log_level if self._context.is_main else tuning.log_level_replica
        if level != "passive":
            transformers.logging.set_verbosity(transformers.logging.log_levels[level])
        self._use_cache(as_saved=False)
        self._undo.callback(self._use_cache, as_saved=True)
        for wanted, name, apply in (
            (self._options.gradient_checkpointing, "--gradient-checkpointing", self._recompute_activations),
            (tuning.neftune, "--neftune", self._add_noise),
            (tuning.liger, "--trainer-arg use_liger_kernel", self._use_liger),
        ):
            if wanted and not self._parts:
                self._context.report.warning(f"{name} has no effect: it needs a model from transformers.")
            for part in self._parts if wanted else ():
                apply(part)
        if "underflow_overflow" in tuning.debug:
            from transformers.debug_utils import DebugUnderflowOverflow

            DebugUnderflowOverflow(self._model)
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    @contextmanager
    def as_saved(self) -> Iterator[None]:
        """Training needs no cache of keys and values, but whoever loads the result does."""
        self._use_cache(as_saved=True)
        try:
            yield
        finally:
            self._use_cache(as_saved=False)

    def start_checkpointing(self) -> bool:
        """Turn gradient checkpointing on in the middle of a run. False if it is on already, or if this model cannot."""
        parts = [part for part in self._parts if part.supports_gradient_checkpointing]
        if not parts or any(part.is_gradient_checkpointing for part in parts):
            return False
        for part in parts:
            self._recompute_activations(part)
        return True

    def _use_cache(self, *, as_saved: bool) -> None:
        for config, saved in self._saved_use_cache:
            config.use_cache = as_saved and saved

    def _recompute_activations(self, part: Any) -> None:
        if not part.supports_gradient_checkpointing:
            self._context.report.warning(f"A {part.config.model_type} model cannot do gradient checkpointing.")
            return
        given = dict(self._options.tuning.checkpointing)
        own = {name: given.pop(name) for name in ("every_n_layers", "offload") if name in given}
        # The second is its name in older releases of transformers.
        enable = getattr(part, "activation_checkpointing_enable", None) or part.gradient_checkpointing_enable
        enable(given or None, **own)

    def _add_noise(self, part: Any) -> None:
        """Add NEFTune's uniform noise (arXiv 2310.05914) to the embeddings, of size alpha / sqrt(length x width)."""
        alpha = self._options.tuning.neftune

        def noisy(table: nn.Module, inputs: Any, vectors: torch.Tensor) -> torch.Tensor:
            size = alpha / (vectors.shape[-2] * vectors.shape[-1]) ** 0.5
            return vectors + torch.empty_like(vectors).uniform_(-size, size) if table.training else vectors

        tables = {part.get_input_embeddings()}
        if part.config.is_encoder_decoder:
            tables = {side.get_input_embeddings() for side in (part.get_encoder(), part.get_decoder())}
        for table in tables:
            self._undo.callback(table.register_forward_hook(noisy).remove)

    def _use_liger(self, part: Any) -> None:
        from transformers.integrations.liger import apply_liger_kernel

        try:
            apply_liger_kernel(part, self._options.tuning.liger_settings)
        except ImportError as error:
            raise InputError(f"--trainer-arg use_liger_kernel does not work here: {error}") from error

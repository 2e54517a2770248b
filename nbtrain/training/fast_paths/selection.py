"""Choose the fast paths of a step under --compile, and check each against the plain step before it is used.

`mask-pool` suits every objective. What each of the others asks of one that lists it:

- `used-rows`: the weights are read only by the model's forward pass, or in `evaluate` and `save`.
- `last-layer`: the loss reads the last hidden states only at a batch's `places`, or without those at the first token.
- `packed`: `batch` goes through `layout.arrange`, and the loss is a sum over the labelled tokens of a causal model.
- `layers`, `graphs`: `summed_loss` has no side effects. For `graphs`, it also reads nothing back from the device.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch

from nbtrain.core.errors import listing
from nbtrain.training.backends import Backend
from nbtrain.training.context import Context
from nbtrain.training.fast_paths import layers
from nbtrain.training.fast_paths.graphs import (
    CapturedPasses,
    CudaRecorder,
    Fingerprint,
    Mismatch,
    Pass,
    fingerprint,
    require_same,
)
from nbtrain.training.fast_paths.kernels import MaskPool, attention_span, quicker_on_cpu, training_attention
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.objective import Objective, on_device
from nbtrain.training.torch_options import FAST_PATHS, TorchOptions
from nbtrain.training.used_rows import UsedRows, large_untied_table

# `auto` uses a path only on a kind of device where it has been run and has gained.
_AUTO = {"cpu": ("used-rows", "last-layer", "packed", "mask-pool")}
# About ten minutes of training. Compiling takes a minute or two, and saves a fifth at best.
_FLOPS_TO_REPAY_COMPILING = {"cpu": 1e14, "cuda": 3e16}
_TRIAL_ROWS = 3


class FastPaths:
    def __init__(self, objective: Objective, options: TorchOptions, context: Context, backend: Backend) -> None:
        self.objective, self.options, self.context, self.backend = objective, options, context, backend
        self.in_use: list[str] = []
        self.captured: CapturedPasses | None = None
        self._device = backend.device.type
        self._undo = ExitStack()
        self._plain: Fingerprint | None = None
        self._mask_pool: MaskPool | None = None
        self._batch: Batch = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def start(self, epochs: float) -> None:
        """Call before the first step of a run that makes this many passes over its data."""
        asked = self.options.compile
        self._epochs = epochs
        named = {"auto": _AUTO.get(self._device, ()), "on": FAST_PATHS, "off": ()}.get(asked, asked.split(","))
        wanted = [name for name in FAST_PATHS if name in named]
        self.objective.layout = Layout(fixed_shapes=self._device == "cuda")
        for name in wanted:
            try:
                self._require_suitable(name)
            except Mismatch as reason:
                if asked != "auto" and (asked != "on" or name in ("layers", "graphs")):
                    self._give_up(name, reason)
                continue
            try:
                self._turn_on(name)
                self.in_use.append(name)
            except Exception as error:  # Each model refuses in its own way, and the plain step still works.
                self._give_up(name, error)
        self.backend.saved_rows = self._plain = None
        self._report()
        if self.in_use:
            self.context.report.note(f"Fast paths in use (--compile): {listing(self.in_use)}.")

    @contextmanager
    def kernels(self) -> Iterator[None]:
        """Wrap a step's forward and backward passes."""
        is_compiled = "layers" in self.in_use or self.options.tuning.compiles_whole_model
        with (
            training_attention(right_padded=not self.objective.samples_from_model),
            quicker_on_cpu(self._device == "cpu" and not is_compiled, self._mask_pool),
        ):
            yield

    def run(self, forward_backward: Pass, batch: Batch, *, first: bool) -> torch.Tensor:
        def work(inputs: Batch) -> torch.Tensor:
            self._batch = inputs
            return forward_backward(inputs)

        return self.captured.run(work, batch, first=first) if self.captured else work(batch)

    def _require_suitable(self, name: str) -> None:
        objective, options, alone = self.objective, self.options, self.context.world_size == 1
        _require(name in (*objective.fast_paths, "mask-pool"), "it does not apply to this kind of training")
        _require(not options.deepspeed, "it does not work with DeepSpeed")
        _require(not options.tuning.compiles_whole_model, "--trainer-arg torch_compile is given")
        if name in ("last-layer", "layers"):  # They tell a step from an evaluation by whether gradients are on.
            _require(not options.tuning.checkpointing.get("use_reentrant"), "use_reentrant is given")
        if name == "used-rows":
            _require(self._device == "cpu" and alone, "it is for one process on a CPU")
            _require(
                options.tuning.uses_adamw
                and (options.tuning.adam_beta1, options.tuning.adam_beta2)[0] ** 2
                < (options.tuning.adam_beta1, options.tuning.adam_beta2)[1],
                "it is for AdamW",
            )
            _require(large_untied_table(objective.model), "the model has no large embedding of its own to train")
        elif name == "mask-pool":
            _require(
                self._device == "cpu" and not {"layers", "graphs"} & set(self.in_use), "it is for a CPU's own step"
            )
            _require(any(map(_drops, objective.model.modules())), "the model has no dropout")
        elif name == "last-layer":
            find = layers.last_feed_forward if "places" in self._trial_batch() else layers.after_last_attention
            _require(find(objective.model), "the model's last layer is of another kind")
        elif name == "packed":
            lengths = objective.lengths
            _require((options.batch_size or 1) > 1 and np.median(lengths) < lengths.max(), "there is no padding")
            _require(lengths.max() <= attention_span(objective.model.config), "rows are longer than the model's window")
            # NEFTune's noise is scaled by the length of a row.
            _require(not options.tuning.neftune, "--neftune is given")
            has_dropout = any(
                value for key, value in objective.model.config.to_dict().items() if _is_attention_dropout(key)
            )
            _require(self._device != "cuda" or not has_dropout, "its GPU kernel has no attention dropout")
        elif name == "layers":
            _require(layers.repeated_layers(objective.model), "the model has no repeated layers")
            weights = sum(weight.numel() for weight in objective.model.parameters())
            flops = 6.0 * weights * self._epochs * float(objective.lengths.sum(dtype=np.int64))
            repays = flops > _FLOPS_TO_REPAY_COMPILING.get(self._device, np.inf)
            _require(repays or options.compile != "on", "the run is too short to repay it (--compile layers insists)")
        elif name == "graphs":
            _require(self._recorder_class(), "it needs an NVIDIA GPU")
            _require(alone, "it is for one process")

    def _turn_on(self, name: str) -> None:
        objective, backend = self.objective, self.backend
        if name == "used-rows":
            table = large_untied_table(objective.model)
            assert table
            backend.used_rows = UsedRows(table, backend.optimizer, backend.saved_rows)
            self._undo.callback(backend.used_rows.close)
        elif name == "mask-pool":
            self._mask_pool = MaskPool(self.options.seed)
        elif name == "graphs":  # Each shape is checked as it is captured.
            objective.layout = dataclasses.replace(objective.layout, fixed_shapes=True)
            self.captured = CapturedPasses(backend, self._recorder_class()(), self._graphs_failed)
        else:
            self._plain = self._plain or self._trial()
            with ExitStack() as undo:
                if name == "packed":
                    undo.callback(setattr, objective, "layout", objective.layout)
                    objective.layout = dataclasses.replace(objective.layout, packed=True)
                elif name == "last-layer" and "places" in self._trial_batch():
                    undo.callback(layers.keep_places(objective.model, lambda: self._batch["places"]))
                elif name == "last-layer":
                    undo.callback(layers.keep_first_token(objective.model))
                else:
                    self.context.report.progress("Compiling")
                    undo.callback(layers.compile_layers(objective.model))
                require_same(self._trial(), self._plain, exact=self._device == "cpu" or backend.precision == "fp32")
                self._undo.push(undo.pop_all())

    def _trial_batch(self) -> Batch:
        """Return a few short rows of different lengths."""
        order = np.argsort(self.objective.lengths, kind="stable")
        count = min(_TRIAL_ROWS, self.options.batch_size or _TRIAL_ROWS, len(order))
        chosen = np.linspace(0, min(len(order) // 8 + count, len(order)) - 1, count).astype(int)
        return self.objective.batch(order[chosen], 0)[0]

    def _trial(self) -> Fingerprint:
        """Return the trial batch's loss and gradients, without dropout. On a CPU this is in float32, to be strict."""
        objective, backend = self.objective, self.backend
        self._batch = on_device(self._trial_batch(), backend.device)
        objective.model.eval()
        is_tight = self.options.gradient_checkpointing or self.options.micro_batch
        with (
            layers.recomputed(objective.model) if is_tight else nullcontext(),
            training_attention(right_padded=True),
            torch.autocast("cpu", enabled=False) if self._device == "cpu" else objective.autocast(),
        ):
            loss = objective.summed_loss(objective.model, self._batch)
            return fingerprint(loss, torch.autograd.grad(loss, backend.weights, allow_unused=True))

    def _recorder_class(self) -> Any:
        return CudaRecorder if self._device == "cuda" else None

    def _graphs_failed(self, error: Exception) -> None:
        self.in_use.remove("graphs")
        self._give_up("graphs", error)
        self._report()

    def _give_up(self, name: str, error: Exception) -> None:
        first_line = str(error).strip().partition("\n")[0][:200]
        reason = first_line if isinstance(error, Mismatch) else f"it raised {type(error).__name__}: {first_line}"
        self.context.report.note(f"The fast path {name} is not used: {reason}.")

    def _report(self) -> None:
        self.context.record_choices({"compile": ",".join(self.in_use) or "off"})


def _require(condition: Any, reason: str) -> None:
    if not condition:
        raise Mismatch(reason)


def _drops(module: torch.nn.Module) -> bool:
    share = module.p if isinstance(module, torch.nn.Dropout) else getattr(module, "dropout", 0)
    return isinstance(share, float) and share > 0


def _is_attention_dropout(key: str) -> bool:
    return "drop" in key and key.startswith(("attn", "attention"))

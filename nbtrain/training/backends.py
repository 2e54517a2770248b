"""Where a step runs: one process, DDP or DeepSpeed, through Accelerate."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs, TorchDynamoPlugin
from accelerate.utils.deepspeed import DummyOptim
from torch import nn
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from nbtrain.core.errors import InputError
from nbtrain.training.context import Context
from nbtrain.training.objective import Objective
from nbtrain.training.ranks import DTYPES, choose_precision, configure_tf32
from nbtrain.training.sharding import deepspeed_plugin
from nbtrain.training.torch_options import TorchOptions
from nbtrain.training.used_rows import UsedRows

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)
_SMALL = 1 << 15


def build_optimizer(objective: Objective, options: TorchOptions, device: torch.device) -> Any:
    groups = _parameter_groups(objective, options)
    if options.tuning.uses_adamw:
        settings = {
            "lr": options.lr,
            "betas": (options.tuning.adam_beta1, options.tuning.adam_beta2),
            "eps": options.tuning.adam_epsilon,
        }
        return torch.optim.AdamW(groups, **settings, fused=options.tuning.optimizer != "adamw_torch")
    try:
        return _from_transformers(objective.model, groups, options, device)
    except (ImportError, TypeError, ValueError, NotImplementedError) as error:
        raise InputError(f"The optimiser {options.tuning.optimizer} does not work here: {error}") from error


def _parameter_groups(objective: Objective, options: TorchOptions) -> list[dict[str, Any]]:
    model = objective.model
    in_norms = {
        id(weight) for part in model.modules() if isinstance(part, nn.LayerNorm) for weight in part.parameters()
    }
    shares = {id(weight): share for weights, share in objective.lr_groups for weight in weights}
    groups: dict[tuple[float, bool], list[Any]] = {(1.0, True): [], (1.0, False): []}
    groups |= {(share, decays): [] for _, share in objective.lr_groups for decays in (True, False)}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            decays = id(weight) not in in_norms and not _NO_DECAY.search(name)
            groups[shares.get(id(weight), 1.0), decays].append(weight)
    return [
        {"params": weights, "weight_decay": options.weight_decay * decays, "lr": (options.lr or 0) * share}
        for (share, decays), weights in groups.items()
        if weights or share == 1
    ]


def _from_transformers(model: Any, groups: list[dict[str, Any]], options: TorchOptions, device: torch.device) -> Any:
    """transformers knows some forty optimisers by name, and the packages that they come from."""
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        use_cpu=device.type == "cpu",
        learning_rate=options.lr,
        weight_decay=options.weight_decay,
        gradient_accumulation_steps=options.micro_batches,
        adam_beta1=options.tuning.adam_beta1,
        adam_beta2=options.tuning.adam_beta2,
        adam_epsilon=options.tuning.adam_epsilon,
        optim=options.tuning.optimizer,
        optim_args=options.tuning.optimizer_arguments,
        optim_target_modules=options.tuning.optimizer_targets,
    )
    build, settings = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    # Some of them choose their own groups, or take the whole model.
    for name in ("params", "model", "optimizer_dict"):
        groups = settings.pop(name, groups)
    optimizer = build(groups, **settings)
    if settings.get("optim_bits") == 8:  # Embeddings train unstably with 8-bit moments.
        from bitsandbytes.optim import GlobalOptimManager

        for table in (part for part in model.modules() if isinstance(part, nn.Embedding)):
            GlobalOptimManager.get_instance().register_module_override(table, "weight", {"optim_bits": 32})
    return optimizer


@contextmanager
def open_backend(
    objective: Objective, options: TorchOptions, context: Context, device: torch.device
) -> Iterator["Backend"]:
    try:
        yield (DeepSpeedBackend if options.deepspeed else Backend)(objective, options, context, device)
    finally:
        unset_hf_deepspeed_config()  # Or models that are loaded afterwards would be sharded.


class Backend:
    """One process, or DDP over several."""

    state_layout = "no DeepSpeed"
    """How the optimiser's state is stored. It can be restored only into the same layout."""

    def __init__(self, objective: Objective, options: TorchOptions, context: Context, device: torch.device) -> None:
        self.options, self.context, self.device = options, context, device
        self.precision = choose_precision(options.precision, device, objective.model)
        configure_tf32(options, self.precision, device, context.report)
        if self.precision != "fp32":
            objective.autocast = partial(torch.autocast, device.type, DTYPES[self.precision])
        self.weights = [weight for weight in objective.model.parameters() if weight.requires_grad]
        self.used_rows: UsedRows | None = None
        self.saved_rows: dict[str, torch.Tensor] | None = None
        """What the checkpoint holds for `UsedRows`, if it was in use."""
        self.keeps_gradients = False
        """Set to clear gradients in place, so that they keep their addresses."""
        self._updates = 0
        self.model, self.optimizer = self._prepare(objective)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        if callable(getattr(self.optimizer, "train", None)):  # Schedule-free optimisers insist.
            self.optimizer.train()

    def _prepare(self, objective: Objective) -> tuple[Any, ...]:
        objective.model.to(self.device)
        optimizer = build_optimizer(objective, self.options, self.device)
        self._start_accelerate()
        return tuple(self.accelerator.prepare(objective.model, optimizer))

    def _start_accelerate(self, **plugins: Any) -> None:
        tuning = self.options.tuning
        AcceleratorState._reset_state(reset_partial_state=True)  # A script may train several times.
        if self.device.type == "cpu":  # Accelerator(cpu=True) would turn DeepSpeed off.
            PartialState(cpu=True)
        ddp = {name.removeprefix("ddp_"): value for name, value in vars(tuning).items() if name.startswith("ddp_")}
        if tuning.compiles_whole_model:
            plugins["dynamo_plugin"] = TorchDynamoPlugin(
                backend=tuning.compile_backend or "inductor", mode=tuning.compile_mode
            )
        self.accelerator = Accelerator(
            mixed_precision=self.mixed_precision, kwargs_handlers=[DistributedDataParallelKwargs(**ddp)], **plugins
        )

    @property
    def mixed_precision(self) -> str:
        """Return the precision for Accelerate, which also applies it to evaluation. A CPU evaluates in float32."""
        return "no" if self.precision == "fp32" or self.device.type == "cpu" else self.precision

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def scale_lr(self, factor: float) -> None:
        for group, peak in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = peak * factor

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        """Wrap one micro-batch. Ranks exchange their gradients in the last one only."""
        exchanges = last or self.options.tuning.accumulation.get("sync_each_batch")
        return nullcontext() if exchanges else self.accelerator.no_sync(self.model)

    def backward(self, loss: torch.Tensor) -> None:
        # Gradients are averaged over ranks, and each rank's loss is already a share of the sum.
        rate = {"learning_rate": self.lr} if self.accelerator.has_lomo_optimizer else {}
        self.accelerator.backward(loss * self.context.world_size if self.context.world_size > 1 else loss, **rate)

    def clip_and_update(self) -> torch.Tensor | float | None:
        """Update the weights, and return the gradient's norm before clipping."""
        self.accelerator.unscale_gradients()
        gradients = [self.used_rows.take_gradient()] if self.used_rows else []
        gradients += [weight.grad for weight in self.weights if weight.grad is not None]
        norm = clip_gradients(gradients, self.options.tuning.max_grad_norm) if gradients else None
        # Accelerate's wrapper searches the disk for a package at each step, and is needed only for these two.
        is_special = self.accelerator.scaler or self.accelerator.has_lomo_optimizer
        (self.optimizer if is_special else self.optimizer.optimizer).step()
        if self.used_rows:
            self.used_rows.update()
        self.clear_gradients()
        self._count_update()
        return norm

    def clear_gradients(self) -> None:
        if not self.keeps_gradients:
            for weight in self.weights:
                weight.grad = None
        elif gradients := [weight.grad for weight in self.weights if weight.grad is not None]:
            torch._foreach_zero_(gradients)

    def _count_update(self) -> None:
        self._updates += 1
        every = self.options.tuning.empty_cache_every
        if every and self._updates % every == 0 and self.device.type != "cpu":
            torch.get_device_module(self.device).empty_cache()

    def current_weights(self) -> AbstractContextManager[Any]:
        """Wrap anything that reads the weights outside a step."""
        return self.used_rows.all_current() if self.used_rows else nullcontext()

    def gathered_weights(self) -> dict[str, Any] | None:
        """Return the whole weights, or None where the model holds its own. Every rank calls this."""
        return None

    def save_optimizer(self, folder: Path) -> None:
        if self.context.is_main:
            scaler, rows = self.accelerator.scaler, self.used_rows.snapshot() if self.used_rows else self.saved_rows
            with self.current_weights():
                saved = {"state": self.optimizer.state_dict()["state"], "scaler": scaler and scaler.state_dict()}
                torch.save(saved | {"used_rows": rows}, folder / "optimizer.pt")

    def restore_optimizer(self, folder: Path) -> None:
        """Restore its state but not its settings, which `resume` may have changed."""
        saved = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved["state"]})
        self.saved_rows = saved.get("used_rows")
        if self.accelerator.scaler and saved["scaler"]:
            self.accelerator.scaler.load_state_dict(saved["scaler"])


class DeepSpeedBackend(Backend):
    """DeepSpeed clips and updates by itself, at the end of the last micro-batch's backward pass."""

    def _prepare(self, objective: Objective) -> tuple[Any, ...]:
        plugin = deepspeed_plugin(self.options, self.mixed_precision, self.context.world_size)
        self.state_layout = f"ZeRO-{int(plugin.zero_stage)} on {self.context.world_size} processes"
        # An adapter's frozen base is loaded from where it came from.
        self._trained_only = type(objective.model).__name__.startswith("PeftModel")
        if "optimizer" in plugin.deepspeed_config:
            optimizer = DummyOptim(self.weights)
        else:
            optimizer = build_optimizer(objective, self.options, self.device)
        self._start_accelerate(deepspeed_plugin=plugin)
        return tuple(self.accelerator.prepare(objective.model, optimizer))

    def accumulating(self, *, last: bool) -> AbstractContextManager[Any]:
        self.accelerator.sync_gradients = last
        return nullcontext()

    def backward(self, loss: torch.Tensor) -> None:
        self.accelerator.backward(loss * self.context.world_size, scale_wrt_gas=False)

    def clip_and_update(self) -> torch.Tensor | float | None:
        self._count_update()
        return self.model.get_global_grad_norm()

    def gathered_weights(self) -> dict[str, Any] | None:
        if self.model.zero_optimization_stage() != 3:
            return None
        weights: dict[str, Any] | None = self.model._zero3_consolidated_16bit_state_dict(
            exclude_frozen_parameters=self._trained_only
        )
        return weights

    def save_optimizer(self, folder: Path) -> None:
        self.model.save_checkpoint(str(folder), tag="deepspeed", exclude_frozen_parameters=self._trained_only)

    def restore_optimizer(self, folder: Path) -> None:
        self.model.load_checkpoint(
            str(folder), tag="deepspeed", load_module_strict=not self._trained_only, load_lr_scheduler_states=False
        )


def clip_gradients(gradients: list[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Clip the gradients themselves, as `clip_grad_norm_` does. A `max_norm` of 0 only measures them."""
    if gradients[0].is_cpu:  # A dot product uses every core, and torch's norm does not.
        flats = [part.reshape(-1) for part in gradients]
        small = [flat for flat in flats if len(flat) < _SMALL]
        flats = [flat for flat in flats if len(flat) >= _SMALL] + ([torch.cat(small)] if small else [])
        norm = torch.stack([torch.dot(flat, flat) for flat in flats]).sum().sqrt()
    else:
        norm = torch.nn.utils.get_total_norm(gradients)
    if max_norm > 0:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm

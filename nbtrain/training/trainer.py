"""transformers' Trainer, fed by our batch plan and normalised over the whole step."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, Trainer

from nbtrain.core.errors import InputError
from nbtrain.training.clipping import CpuClipper
from nbtrain.training.context import Context
from nbtrain.training.cpu_kernels import quicker_on_cpu
from nbtrain.training.objective import Batch, Objective, on_device
from nbtrain.training.ranks import seed_step


def has_adapter(model: Any) -> bool:
    return type(model).__name__.startswith("PeftModel")


class JobTrainer(Trainer):
    lr_scheduler: Any

    def __init__(
        self,
        job: Objective,
        context: Context,
        arguments: Any,
        next_rows: Callable[[], np.ndarray],
        lr_curve: Callable[[int], float],
    ) -> None:
        try:
            super().__init__(model=job.model, args=arguments)
        except (ValueError, RuntimeError, ImportError) as error:
            if not arguments.report_to:
                raise
            raise InputError(f"--report-to {','.join(arguments.report_to)} does not work here: {error}") from error
        self.remove_callback(PrinterCallback)
        self.job, self.context = job, context
        self._next_rows, self._lr_curve = next_rows, lr_curve
        self.loss_is_scaled_for_ga = True
        self.loss_sum = torch.zeros((), device=arguments.device)
        """This rank's share of the steps' mean losses, since it was last cleared."""
        self.grad_norm: Any = None
        is_plain = context.world_size == 1 and not (arguments.deepspeed or arguments.torch_compile)
        may_clip = is_plain and arguments.device.type == "cpu" and arguments.max_grad_norm > 0
        self.clipper = CpuClipper(job.model) if may_clip else None

    def get_train_dataloader(self) -> Iterator[None]:
        return iter(())

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> tuple[list[Batch], float]:
        """This rank's forward passes for the next step, and the step's total weight over all ranks."""
        context, step = self.context, self.state.global_step
        is_first_pass = step % self.job.passes == 0
        if is_first_pass:
            self._rows = self._next_rows()
        seed_step(device, self.args.seed, step, context.rank)
        shares = np.array_split(self._rows[context.rank :: context.world_size], self.args.gradient_accumulation_steps)
        # Ranks must make equally many passes, so an empty batch repeats another and counts for nothing.
        parts = [share if len(share) else shares[0] if len(shares[0]) else self._rows[:1] for share in shares]
        if is_first_pass:
            self.job.begin_step(parts[: max(sum(len(share) > 0 for share in shares), 1)])
        batches, weight = [], 0.0
        for share, part in zip(shares, parts, strict=True):
            batch, its_weight = self.job.batch(part, step)
            batches.append({"batch": batch, "counts": float(len(share) > 0)})
            weight += its_weight if len(share) else 0
        return batches, max(sum(context.ranks.gather(weight)), 1e-9)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs | {"batch": on_device(inputs["batch"], self.args.device)}

    def training_step(self, *arguments: Any, **keywords: Any) -> Any:
        with quicker_on_cpu(self.args.device):
            return super().training_step(*arguments, **keywords)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        with self.job.autocast():
            loss = self.job.summed_loss(model, inputs["batch"]) * (inputs["counts"] / num_items_in_batch)
        self.loss_sum += loss.detach() / self.job.passes
        # DDP and DeepSpeed average gradients over ranks, and these are already shares of a sum.
        return loss.float() * self.context.world_size

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*arguments, **keywords)
        slower, share = {id(weight) for weight in self.job.slower[0]}, self.job.slower[1]
        for group in list(optimizer.param_groups) if is_new else ():
            if moved := [weight for weight in group["params"] if id(weight) in slower]:
                group["params"] = [weight for weight in group["params"] if id(weight) not in slower]
                optimizer.add_param_group(group | {"params": moved, "lr": group["lr"] * share})
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None:
            self.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer or self.optimizer, self._lr_curve)
        return self.lr_scheduler

    def _clip_grad_norm(self, model: Any) -> Any:
        return self.clipper.clip(self.args.max_grad_norm) if self.clipper else super()._clip_grad_norm(model)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        self.grad_norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        return self.grad_norm

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # The inherited one counts the parameters again at every step.

    def save_models(self, folder: Path) -> None:
        """Every rank calls this, since under ZeRO-3 each holds a part of the weights."""
        weights = None
        if self.is_deepspeed_enabled and self.deepspeed.zero_optimization_stage() == 3:
            weights = self.deepspeed._zero3_consolidated_16bit_state_dict(
                exclude_frozen_parameters=has_adapter(self.model)
            )
        if self.context.is_main:
            self.job.save(folder / "models", weights)

    @property
    def layout(self) -> str:
        """How the optimiser's state is stored. It can be restored only into the same layout."""
        if self.is_deepspeed_enabled:
            return f"ZeRO-{int(self.deepspeed.zero_optimization_stage())} on {self.context.world_size} processes"
        return "no DeepSpeed"

    def save_optimizer(self, folder: Path) -> None:
        if self.is_deepspeed_enabled:
            self.deepspeed.save_checkpoint(
                str(folder), tag="deepspeed", exclude_frozen_parameters=has_adapter(self.model)
            )
        elif self.context.is_main:
            scaler = self.accelerator.scaler
            saved = {"state": self.optimizer.state_dict()["state"], "scaler": scaler and scaler.state_dict()}
            torch.save(saved, folder / "optimizer.pt")

    def restore_optimizer(self, folder: Path) -> None:
        """Restore its state but not its settings, which `resume` may have changed."""
        rates = [group["lr"] for group in self.optimizer.param_groups]
        if self.is_deepspeed_enabled:
            self.deepspeed.load_checkpoint(
                str(folder),
                tag="deepspeed",
                load_module_strict=not has_adapter(self.model),
                load_lr_scheduler_states=False,
            )
        else:
            saved = torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": saved["state"]})
            if self.accelerator.scaler and saved["scaler"]:
                self.accelerator.scaler.load_state_dict(saved["scaler"])
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

"""Build the optimiser. Its groups keep their order, since checkpoints number the weights by it."""

import re
from typing import Any

import torch
from torch import nn

from nbtrain.core.errors import InputError
from nbtrain.training.objective import Objective
from nbtrain.training.torch_options import TorchOptions

_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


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

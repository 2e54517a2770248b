"""A worker's memory plan, made before it fetches any weights."""

import dataclasses
from typing import TypeVar

import torch

from nbtrain.core.errors import InputError
from nbtrain.core.text import size_text
from nbtrain.data import limits
from nbtrain.models import memory_plan
from nbtrain.models.memory import LIBRARIES, Lengths, Machine
from nbtrain.training.context import Context
from nbtrain.training.ranks import has_bf16
from nbtrain.training.torch_options import PretrainedOptions

AnyOptions = TypeVar("AnyOptions", bound=PretrainedOptions)


def fitted(
    workloads: memory_plan.Workloads, options: AnyOptions, lengths: Lengths, context: Context, device: torch.device
) -> AnyOptions:
    """Return the options with the micro-batch and the checkpointing that fit.

    The first of the `workloads` is this stage.
    """
    machine = _machine(options, context, device)
    try:
        stages = workloads(options, lengths)
    except InputError:  # A run that resumes may no longer have its starting model, and any other will explain.
        stages = []
    if not stages:
        return dataclasses.replace(options, tries_longest_first=True)
    # A later stage that cannot fit is better known now than in some hours.
    for one in (memory_plan.plan(work, options, machine) for work in stages):
        if memory_plan.is_hopeless(one, options):
            advice = memory_plan.refusal(one, workloads, options, lengths, machine)
            raise InputError(f"{advice} If more memory is free than that, say so with run.resume(memory=...).")
    plan = memory_plan.plan(stages[0], options, machine)
    if choices := plan.choices(options):
        context.report.note(choices)
    if not plan.fits:
        needed, free = size_text(plan.needs.total), size_text(plan.available)
        context.report.warning(f"This may run out of memory: it needs about {needed}, and {free} is free.")
    context.record_choices({"gradient_checkpointing": plan.checkpoints})
    return dataclasses.replace(
        options,
        gradient_checkpointing=plan.checkpoints,
        micro_batch=plan.rows if plan.rows < stages[0].rows else None,
        tries_longest_first=not plan.is_roomy,
    )


def _machine(options: PretrainedOptions, context: Context, device: torch.device) -> Machine:
    """Return what is free now, with the libraries already loaded. All ranks plan for the one that has least."""
    kind = "cuda" if device.type == "cuda" else "cpu"
    free = torch.cuda.mem_get_info(device)[0] if kind == "cuda" else limits.free_bytes(options.procs)
    available = min(context.ranks.gather(options.memory or free + LIBRARIES[kind]))
    return Machine(kind, available, has_bf16(device), context.world_size)

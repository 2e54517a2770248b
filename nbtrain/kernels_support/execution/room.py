"""The memory plan as the kernel makes it: for --check, and to refuse at launch what no worker could hold."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, RunFailed
from nbtrain.data import limits
from nbtrain.data.findings import Findings
from nbtrain.engines.base import Engine
from nbtrain.engines.registry import get_engine
from nbtrain.kernels_support.execution import gpus
from nbtrain.models import memory_plan
from nbtrain.models.checks import read_config, require_trainable, saved_model
from nbtrain.models.memory import Lengths, Machine


def require_fit(engine: Engine, options: Any, *, names_model: bool) -> None:
    """Against all of the device's memory, since the run may be waiting for another to leave it.

    A default model is small, and is not worth asking the hub about.
    """
    if (lengths := engine.longest_allowed(options)) is None or not (names_model or options.memory):
        return
    try:
        config = (name := saved_model(options.model)) and read_config("--model", name)
        engine.workloads(options, lengths)
    except (InputError, RunFailed):  # The worker explains why a model cannot be loaded.
        return
    if config:
        require_trainable(options.model, config, has_lora=bool(options.lora))
    if machine := _machine(options, free=False):
        memory_plan.require_fit(engine.workloads, options, lengths, machine)


def with_plan(engine: Engine, options: Any, findings: Findings) -> Callable[[], Findings] | None:
    """The findings' pending part, followed by the plan, which needs the lengths that a tokenizer counts there."""
    examples, allowed = findings.pending, engine.longest_allowed(options)
    if allowed is None:
        return examples
    return partial(_plan, engine.name, options, examples, allowed)


def _plan(engine_name: str, options: Any, examples: Callable[[], Findings] | None, allowed: Lengths) -> Findings:
    late = examples() if examples else Findings()
    if (machine := _machine(options, free=True)) is None:
        late.notes.append("For a memory plan, say with --memory how much each of the other machine's devices has.")
        return late
    lengths = Lengths(*late.longest) if late.longest else allowed
    try:
        late.add(memory_plan.describe(get_engine(engine_name).workloads, options, lengths, machine))
    except (InputError, RunFailed) as error:
        late.notes.append(f"There is no memory plan. {str(error).splitlines()[0]}")
    return late


def _machine(options: Any, *, free: bool) -> Machine | None:
    """None if the run goes to a machine of which nothing is known."""
    is_elsewhere = bool(options.hosts or options.slurm)
    found = [] if is_elsewhere else gpus.candidates(options.device)
    on_gpu = bool(found) or (is_elsewhere and options.device != "cpu")
    if options.memory or is_elsewhere:
        available = options.memory
    elif found:
        available = gpus.most_bytes(found, free=free)
    else:
        available = limits.free_bytes(options.procs) if free else limits.memory_bytes() // options.procs
    has_bf16 = gpus.have_bf16(found) if on_gpu else _cpu_has_bf16()
    world_size = options.procs * max(len(options.hosts or ()), 1)
    return Machine("cuda" if on_gpu else "cpu", available, has_bf16, world_size) if available else None


def _cpu_has_bf16() -> bool:
    with suppress(OSError):
        return "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False

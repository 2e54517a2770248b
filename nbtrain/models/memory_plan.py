"""Fit a stage into the memory at hand: choose its micro-batch and checkpointing, or say what would fit."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.core.options import flag_of
from nbtrain.core.text import size_text
from nbtrain.data.findings import Findings
from nbtrain.models.memory import Estimate, Lengths, Machine, Workload, estimate
from nbtrain.training.torch_options import PretrainedOptions

Workloads = Callable[[Any, Lengths], list[Workload]]
"""The stages of a run with these options. There are none if a model's sizes are not known."""

# The plan may be this much too high, so a run that is over the free memory by less is still tried.
_DOUBT = 1.2
_ROOMY = 0.6
_SHORTER = (16384, 8192, 4096, 2048, 1024, 512, 256, 128)
_TABLE = "Memory at the peak, for each process"


class DoesNotFit(InputError):
    changes: dict[str, Any] | None = None
    """The options with which it would."""


@dataclass(frozen=True)
class Plan:
    work: Workload
    rows: int
    checkpoints: bool
    needs: Estimate
    available: int

    @property
    def fits(self) -> bool:
        return self.needs.total <= self.available

    @property
    def is_roomy(self) -> bool:
        return self.needs.total < _ROOMY * self.available

    def as_dict(self) -> dict[str, int]:
        parts = {name: getattr(self.needs, name) for name in ("weights", "optimizer", "activations", "total")}
        return parts | {"available": self.available}

    def choices(self, options: PretrainedOptions) -> str | None:
        """Return a sentence on what was changed to make it fit."""
        split = f"passes of {counted(self.rows, 'row')} in place of {self.work.rows:,}" * (self.rows < self.work.rows)
        checkpoints = "gradient checkpointing" * (self.checkpoints and not options.gradient_checkpointing)
        if not (changes := " and ".join(filter(None, (split, checkpoints)))):
            return None
        return (
            f"To fit in {size_text(self.available)}, {self.subject} takes {changes}, and then needs about "
            f"{size_text(self.needs.total)}. Each step still learns from the same rows."
        )

    @property
    def subject(self) -> str:
        return f"the {self.work.stage} stage" if self.work.stage else "training"


def plan(work: Workload, options: PretrainedOptions, machine: Machine) -> Plan:
    """Smaller passes cost next to nothing, and checkpointing a third more time, so that comes last.

    If nothing fits, this is the plan that needs least.
    """
    counts = sorted({math.ceil(work.rows / passes) for passes in range(1, work.rows + 1)}, reverse=True)
    plans = [
        Plan(work, rows, checkpoints, estimate(work, options, machine, rows, checkpoints), machine.available)
        for checkpoints in dict.fromkeys((options.gradient_checkpointing, True))
        for rows in (counts if work.splits else counts[:1])
    ]
    return next((one for one in plans if one.fits), None) or min(plans, key=lambda one: one.needs.total)


def tightest(workloads: Workloads, options: PretrainedOptions, lengths: Lengths, machine: Machine) -> Plan | None:
    plans = [plan(work, options, machine) for work in workloads(options, lengths)]
    return max(plans, key=lambda one: one.needs.total, default=None)


def is_hopeless(one: Plan, options: PretrainedOptions) -> bool:
    return one.needs.total > one.available * (1 if options.memory else _DOUBT)


def refusal(
    one: Plan, workloads: Workloads, options: PretrainedOptions, lengths: Lengths, machine: Machine
) -> DoesNotFit:
    """Adapters and quantisation change the result, so they are only ever suggested."""
    limit = f"--memory is {size_text(one.available)}" if options.memory else f"there is {size_text(one.available)}"
    needs = one.needs
    text = (
        f"This does not fit: {one.subject} needs at least {size_text(needs.total)}, and {limit}. The weights take "
        f"{size_text(needs.weights)}, the optimiser {size_text(needs.optimizer)}, and activations and libraries "
        f"{size_text(needs.activations + needs.libraries)}."
    )
    least = needs.total
    for changes, shorter in _remedies(options, lengths.longest):
        others = {name: value for name, value in changes.items() if name not in ("block_size", "max_length")}
        # With no memory at all, a plan is the one that needs least.
        starved = dataclasses.replace(machine, available=0)
        smallest = tightest(workloads, dataclasses.replace(options, **others), lengths.within(shorter), starved) or one
        least = min(least, smallest.needs.total)
        if least <= one.available:
            flags = " ".join(f"{flag_of(name)} {value}" for name, value in changes.items())
            error = DoesNotFit(f"{text} The least change that fits is {flags}, which needs {size_text(least)}.")
            error.changes = changes
            return error
    return DoesNotFit(f"{text} With adapters and short rows it still needs {size_text(least)}. Choose a smaller model.")


def _remedies(options: PretrainedOptions, length: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Return the remedies from the one that changes the result least, each with the longest sequence that it leaves."""
    last: dict[str, Any] = {}
    if not getattr(options, "from_scratch", False):
        steps: list[dict[str, Any]] = [] if options.lora else [{"lora": 16}]
        kinds = {None: ("8bit", "4bit"), "8bit": ("4bit",)}.get(options.quantize, ())
        steps += [{"quantize": kind} for kind in kinds if not options.deepspeed]
        for last in steps:
            yield last, length
    for smaller in options.smaller_steps():
        yield (last := last | smaller), length
    name = "block_size" if getattr(options, "block_size", None) else "max_length"
    for shorter in (size for size in _SHORTER if size < length):
        yield last | {name: shorter}, shorter


def require_fit(workloads: Workloads, options: PretrainedOptions, lengths: Lengths, machine: Machine) -> None:
    """Refuse a launch that cannot fit, knowing only the most tokens that a row may have.

    It refuses what even short rows rule out.
    """
    if (one := tightest(workloads, options, Lengths(1), machine)) and is_hopeless(one, options):
        raise refusal(one, workloads, options, lengths, machine)


def describe(workloads: Workloads, options: PretrainedOptions, lengths: Lengths, machine: Machine) -> Findings:
    """Describe, for --check, the stage that needs most, with the verdict."""
    findings = Findings()
    if (one := tightest(workloads, options, lengths, machine)) is None:
        findings.notes.append("There is no memory plan, since the model's sizes are not known before it is loaded.")
        return findings
    needs = one.needs
    rows = {
        "weights": needs.weights,
        "optimiser and gradients": needs.optimizer,
        f"activations, for {counted(one.rows, 'row')} of {one.work.tokens:,} tokens": (needs.activations),
        "libraries": needs.libraries,
        "total": needs.total,
        "available": one.available,
    }
    findings.plan = one.as_dict()
    findings.tables[_TABLE] = pd.DataFrame({one.subject: list(rows), "size": list(map(size_text, rows.values()))})
    if one.fits:
        findings.notes.append(f"It fits: it needs about {size_text(needs.total)} of {size_text(one.available)}.")
        chosen = (plan(work, options, machine).choices(options) for work in workloads(options, lengths))
        findings.notes += filter(None, chosen)
    else:
        findings.warnings.append(str(refusal(one, workloads, options, lengths, machine)))
    return findings

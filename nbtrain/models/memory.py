"""The bytes that a stage of training needs at its peak, by formula. docs/memory.md explains it."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from nbtrain.models.sizes import Sizes
from nbtrain.training.torch_options import PretrainedOptions, planned_precision

WIDENED_BYTES = 2_000_000_000
"""A narrow model up to this size in float32 is widened as a whole while it samples on a CPU."""
CPU_CACHE_BYTES, GPU_CACHE_SHARE = 1 << 30, 1 / 8
"""The most keys and values that sampling holds at once."""
LARGE_MATRIX = 8_000_000
"""Widening a matrix of more weights would leave gigabytes of gaps in the heap, so a worker gives its memory back."""

LIBRARIES = {"cpu": 950_000_000, "cuda": 700_000_000}
# NF4 with double quantisation adds 0.127 bits a weight.
_QUANTISED_BYTES = {"4bit": 0.516, "8bit": 1.002}
_CHUNK_LOGITS = 1 << 25
_EVALUATION_TOKENS = 4096
# An allocator cannot reuse every gap that it is given back.
_SLACK = {"cpu": 1.25, "cuda": 1.1}
# Dequantising a matrix for each product leaves more of them in a CPU's heap. This is measured, for each layer.
_QUANTISED_GAPS = {"cpu": 15_000_000, "cuda": 0}


class Lengths(NamedTuple):
    longest: int
    """The tokens of the longest sequence in the data."""
    prompt: int = 0
    """Those of its prompt, which is read once for all the replies to it."""

    def within(self, most: int) -> "Lengths":
        return self if self.longest <= most else Lengths(most, min(self.prompt, most * 3 // 4))


@dataclass(frozen=True)
class Workload:
    """One stage, as its engine will run it."""

    trained: tuple[Sizes, ...]
    rows: int
    """In a forward pass, as asked for."""
    length: int
    """The most tokens in one of its sequences."""
    tokens: int
    """The most in one row, which may hold several replies to a prompt."""
    frozen: tuple[Sizes, ...] = ()
    """Reference and reward models."""
    shared: int = 0
    """How many of all these models rest on the first one's weights under LoRA."""
    predicts_tokens: bool = True
    sampled: int = 0
    """Sequences that are generated together."""
    splits: bool = True
    """As `Objective.splits`."""
    has_reference: bool = False
    """Whether the last of the frozen models is the one that the first began as."""
    has_average: bool = False
    has_dropout: bool = True
    eval_rows: int | None = None
    stage: str | None = None
    """Its name, in an engine that has several."""


@dataclass(frozen=True)
class Machine:
    device: str
    """cpu or cuda."""
    available: int
    has_bf16: bool
    world_size: int = 1


@dataclass(frozen=True)
class Estimate:
    weights: int
    optimizer: int
    """With the gradients."""
    activations: int
    """With all else that is needed only for a moment."""
    libraries: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations + self.libraries


def estimate(work: Workload, options: PretrainedOptions, machine: Machine, rows: int, checkpoints: bool) -> Estimate:
    """For one process, with this many rows in a pass."""
    families = [model.family for model in work.trained]
    precision = planned_precision(options.precision, machine.device, machine.has_bf16, families)
    options = replace(options, precision=precision)
    held = [_weights(model, options, trains=True) for model in work.trained]
    held += [_weights(model, options, trains=False) for model in work.frozen]
    if work.has_reference:  # Its vocabulary layer is in float32, as the actor's is.
        held[-1] += (4 - work.frozen[-1].stored_bytes) * work.frozen[-1].vocabulary * work.frozen[-1].width
    twins = work.shared if options.lora and _is_narrow(work.trained[0], options) else 0
    learning = [_trainable(model, options) for model in work.trained]
    weights = sum(held) - twins * held[0] + 4 * (sum(learning) * bool(options.lora) + learning[0] * work.has_average)
    gradients, moments = 4.0 * sum(learning), _moment_bytes(options) * sum(learning)
    if machine.world_size > 1 and not options.deepspeed:
        moments += gradients  # DDP's buckets.
    stage = options.zero_stage
    weights, gradients, moments = (
        size / machine.world_size if stage >= least else size
        for size, least in ((weights, 3), (gradients, 2), (moments, 1))
    )

    tokens = rows * work.tokens
    step = sum(_step(model, work, options, machine, tokens, checkpoints) for model in work.trained)
    step += _head(work, options, machine, tokens, learns=True)
    # In a step of one pass, gradients take the place of the activations that they were computed from.
    if rows >= work.rows and options.micro_batches == 1 and not checkpoints:
        step -= min(gradients, step) / 2
    # No gradients are held outside a step, and nothing but weights while they load.
    passing = (
        step,
        _evaluation(work, options, machine) - gradients,
        _sampling(work, options, machine) - gradients,
        _loading(work.trained[0], options, machine) + held[0] * bool(twins) - gradients - moments,
    )
    activations = max(passing) * _SLACK[machine.device]
    if _quantize(first := work.trained[0], options) and first.width * first.inner <= LARGE_MATRIX:
        activations += _QUANTISED_GAPS[machine.device] * first.layers
    return Estimate(int(weights), int(gradients + moments), int(activations), LIBRARIES[machine.device])


def _is_mixed(options: PretrainedOptions) -> bool:
    return options.precision != "fp32"


def _quantize(model: Sizes, options: PretrainedOptions) -> str | None:
    return model.quantize or options.quantize


def _is_narrow(model: Sizes, options: PretrainedOptions) -> bool:
    return bool(options.lora) and bool(model.stored_bytes == 2 or _quantize(model, options))


def _weights(model: Sizes, options: PretrainedOptions, *, trains: bool) -> float:
    if trains and not options.lora:
        return 4.0 * model.parameters
    matrix_bytes = _QUANTISED_BYTES.get(
        str(_quantize(model, options) if trains else model.quantize), model.stored_bytes
    )
    return model.matrices * matrix_bytes + (model.experts + model.others) * model.stored_bytes


def _trainable(model: Sizes, options: PretrainedOptions) -> int:
    return options.lora * model.adapter_weights if options.lora else model.parameters


def _moment_bytes(options: PretrainedOptions) -> float:
    name = options.tuning.optimizer
    if re.search("sgd|adafactor|lomo", name):
        return 0.0
    return (2 if "8bit" in name else 1 if "4bit" in name else 8) / (2 if re.search("lion|adagrad|rmsprop", name) else 1)


def _layer(model: Sizes, work: Workload, options: PretrainedOptions, machine: Machine) -> float:
    """What one layer keeps of one token for the backward pass."""
    norms = model.width * (2 if options.lora else 4) * (1 if model.is_gated else 0.5)
    # Under autocast each linear map keeps its own narrow copy of its input.
    inputs = model.width * (3 + 1 + model.is_gated if _is_mixed(options) else 2)
    products = inputs + 3 * model.queries + 2 * model.keys + model.inner * (4 if model.is_gated else 2)
    scores = model.heads * work.length * _kept_scores(model, work, options, machine)
    return 4 * norms + (2 if _is_mixed(options) else 4) * (products + scores + 7 * (options.lora or 0))


def _kept_scores(model: Sizes, work: Workload, options: PretrainedOptions, machine: Machine) -> int:
    """Return how many copies of its scores attention keeps. A fused kernel keeps none."""
    drops = work.has_dropout and model.has_attention_dropout
    if model.has_plain_attention:  # Before and after the softmax, which is in float32 whatever the precision.
        return 2 + 2 * _is_mixed(options) + drops
    if machine.device == "cpu":  # There, attention with dropout or in 16 bits is spelt out.
        return 2 if drops else int(_is_mixed(options))
    return int(model.has_attention_bias)


def _step(
    model: Sizes, work: Workload, options: PretrainedOptions, machine: Machine, tokens: int, checkpoints: bool
) -> float:
    layer = _layer(model, work, options, machine)
    kept = model.layers * 4 * model.width + layer if checkpoints else model.layers * layer
    if _is_narrow(model, options):  # One matrix at a time is widened, but autograd keeps a widened expert.
        copies = 4.0 * (model.width * model.inner + model.experts / (model.layers if checkpoints else 1))
    else:
        copies = 2.0 * (model.matrices + model.experts) * _is_mixed(options)
    return tokens * (kept + layer / 2) + copies


def _head(work: Workload, options: PretrainedOptions, machine: Machine, tokens: int, *, learns: bool) -> float:
    """The chunked loss: a few copies of a chunk of logits, and of the vocabulary layer."""
    if not work.predicts_tokens:
        return 0.0
    model = work.trained[0]
    matrix = model.vocabulary * model.width * (2 if _is_mixed(options) else 4)
    is_copied = _is_mixed(options) and not (options.lora and model.stored_bytes == 2)
    return 3 * 4.0 * min(tokens * model.vocabulary, _CHUNK_LOGITS) + matrix * (
        is_copied + (learns and not options.lora)
    )


def _evaluation(work: Workload, options: PretrainedOptions, machine: Machine) -> float:
    model = work.trained[0]
    tokens = min(max(_EVALUATION_TOKENS, work.length), (work.eval_rows or 10**6) * work.tokens)
    states = 0 if work.predicts_tokens else model.layers * model.width
    return 4.0 * tokens * (3 * model.inner + 6 * model.width + states) + _head(
        work, options, machine, tokens, learns=False
    )


def _sampling(work: Workload, options: PretrainedOptions, machine: Machine) -> float:
    model = work.trained[0]
    if not work.predicts_tokens:
        return 0.0
    whole = 4 * model.parameters
    widened = whole if machine.device == "cpu" and _is_narrow(model, options) and whole <= WIDENED_BYTES else 0
    cache = 2 * model.layers * model.keys * work.length * (2 if _is_mixed(options) else 4)
    most = CPU_CACHE_BYTES if machine.device == "cpu" else GPU_CACHE_SHARE * machine.available
    return widened + min(work.sampled * cache, max(most, cache)) + 12.0 * work.sampled * model.vocabulary


def _loading(model: Sizes, options: PretrainedOptions, machine: Machine) -> float:
    if machine.device != "cpu":
        return 0.0
    if options.quantize and not model.quantize:  # bitsandbytes works on several float32 copies of a matrix.
        return 20.0 * model.width * model.inner
    return 2.0 * model.parameters if model.stored_bytes == 2 and not options.lora else 0.0

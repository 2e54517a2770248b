"""The bytes that a stage of training needs at its peak, by formula. docs/memory.md explains it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from nbtrain.models.bases import adapter_in, base_of
from nbtrain.models.checks import read_config, saved_model
from nbtrain.training.torch_options import PretrainedOptions, planned_precision

_SPELLINGS = {
    "width": ("hidden_size", "n_embd", "d_model", "dim", "n_embed"),
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "depth"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    "inner": ("intermediate_size", "ffn_dim", "n_inner", "d_ff", "hidden_dim", "encoder_ffn_dim", "ffn_hidden_size"),
    "head_width": ("head_dim", "d_kv"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "activation": ("feed_forward_proj", "hidden_act", "hidden_activation", "activation_function"),
}
# Published Gemma 3 checkpoints leave these to the class.
_DEFAULTS = {
    "gemma3_text": {"vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
}
_GATED_FAMILIES = ("gemma", "modernbert", "t5gemma")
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


@dataclass(frozen=True)
class Sizes:
    family: str
    layers: int
    width: int
    heads: int
    queries: int
    keys: int
    """The widths of all heads' queries, and of their keys."""
    inner: int
    """The feed-forward width that one token passes through."""
    is_gated: bool
    vocabulary: int
    is_tied: bool
    matrices: int
    """The weights of the layers' linear maps, which can be quantised and adapted."""
    experts: int
    """The weights of a mixture of experts, which can be neither."""
    others: int
    adapter_weights: int
    """For each unit of rank."""
    has_attention_dropout: bool
    has_plain_attention: bool
    """Whether it does something to its scores that no fused kernel can, as Gemma 2 and DeBERTa do."""
    has_attention_bias: bool
    """Whether each layer makes a bias as large as its scores, as T5 does."""
    stored_bytes: int
    """Of one weight in the checkpoint."""
    quantize: str | None

    @property
    def parameters(self) -> int:
        return self.matrices + self.experts + self.others

    def without_vocabulary_layer(self) -> "Sizes":
        """Return the sizes as under a classifier's head."""
        return self if self.is_tied else replace(self, others=self.others - self.vocabulary * self.width, is_tied=True)

    def in_float32(self) -> "Sizes":
        return replace(self, stored_bytes=4, quantize=None)

    @classmethod
    def of(cls, config: Mapping[str, Any], quantize: str | None = None) -> "Sizes | None":
        """Return the sizes, or None for an architecture that does not describe itself as a transformer does."""
        text = config.get("text_config") or config
        text = _DEFAULTS.get(str(text.get("model_type")), {}) | dict(text)
        width, layers, heads = (_find(text, name) for name in ("width", "layers", "heads"))
        if not all(isinstance(size, int) for size in (width, layers, heads, text.get("vocab_size"))):
            return None
        head_width = _find(text, "head_width") or width // heads
        shared = text.get("num_key_value_heads") or (1 if text.get("multi_query") else heads)
        queries, keys = heads * head_width, shared * head_width
        activation, family = str(_find(text, "activation")), str(text.get("model_type"))
        is_gated = activation.startswith(("silu", "swi", "gated", "geglu")) or family.startswith(_GATED_FAMILIES)
        maps, inner, experts = 2 + is_gated, _find(text, "inner"), _find(text, "experts") or 0
        inner = max(inner) if isinstance(inner, list) else inner or 4 * width
        expert = (text.get("moe_intermediate_size") or inner) if experts > 1 else 0
        dense = (text.get("shared_expert_intermediate_size") or 0) if expert else inner
        decoder = (text.get("num_decoder_layers") or text.get("decoder_layers") or layers) * bool(
            config.get("is_encoder_decoder")
        )
        layers += decoder
        attentions = layers + decoder
        embedded = text.get("embedding_size") or text.get("word_embed_proj_dim") or width
        is_tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings", True))
        distinct = text.get("num_hidden_groups", layers) / layers  # ALBERT's layers share their weights.
        packed = config.get("quantization_config") or {}
        stored = config.get("dtype") or config.get("torch_dtype") or text.get("dtype") or "float32"
        return cls(
            family=family,
            layers=layers,
            width=width,
            heads=heads,
            queries=queries * attentions // layers,
            keys=keys * attentions // layers,
            inner=dense + expert * (text.get("num_experts_per_tok") or 1),
            is_gated=is_gated,
            vocabulary=text["vocab_size"],
            is_tied=is_tied,
            matrices=int(distinct * width * (attentions * 2 * (queries + keys) + layers * maps * dense))
            + _tower(config.get("vision_config") or {}),
            experts=layers * experts * maps * width * expert,
            others=text["vocab_size"] * embedded * (1 if is_tied else 2) + _positions(text) * width,
            adapter_weights=attentions * (4 * width + 2 * (queries + keys)) + layers * maps * (width + dense),
            has_attention_dropout=any(
                value for name, value in text.items() if "drop" in name and name.startswith(("attn", "attention"))
            )
            or bool(text.get("dropout_rate")),
            has_plain_attention=bool(text.get("attn_logit_softcapping") or text.get("relative_attention")),
            has_attention_bias="relative_attention_num_buckets" in text,
            stored_bytes=2 if str(stored).endswith("16") else 4,
            quantize=("8bit" if packed.get("load_in_8bit") or packed.get("bits") == 8 else "4bit")
            if packed
            else quantize,
        )


def sizes_of(flag: str, value: str | None) -> Sizes | None:
    """Return the sizes of a hub model, a folder or an earlier run's model. An adapter counts as its base."""
    if (name := saved_model(value)) is None:
        return None
    if adapter := adapter_in(name) if Path(name).is_dir() else None:
        base = base_of(adapter)
        return Sizes.of(read_config(flag, base.name), base.quantize)
    return Sizes.of(read_config(flag, name))


def _find(config: Mapping[str, Any], name: str) -> Any:
    return next((config[key] for key in _SPELLINGS[name] if config.get(key)), None)


def _positions(config: Mapping[str, Any]) -> int:
    """Return the rows of a learned table of positions."""
    is_rotary = any("rope" in name or "rotary" in name for name in config)
    is_relative = config.get("position_biased_input") is False or "relative_attention_num_buckets" in config
    return 0 if is_rotary or is_relative else config.get("max_position_embeddings") or config.get("n_positions") or 0


def _tower(config: Mapping[str, Any]) -> int:
    """Return the weights of a vision encoder that is loaded with the language model."""
    width, layers = _find(config, "width") or 0, _find(config, "layers") or 0
    return int(layers * width * (4 * width + 2 * (_find(config, "inner") or 4 * width)))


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
    """Estimate the bytes for one process, with this many rows in a pass."""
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
    """Return what one layer keeps of one token for the backward pass."""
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
    """Count the chunked loss: a few copies of a chunk of logits, and of the vocabulary layer."""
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

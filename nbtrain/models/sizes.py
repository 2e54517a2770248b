"""How large a transformer is, worked out from its config.json with no weights and no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nbtrain.models.bases import adapter_in, base_of
from nbtrain.models.checks import read_config, saved_model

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
        """As under a classifier's head."""
        return self if self.is_tied else replace(self, others=self.others - self.vocabulary * self.width, is_tied=True)

    def in_float32(self) -> "Sizes":
        return replace(self, stored_bytes=4, quantize=None)

    @classmethod
    def of(cls, config: Mapping[str, Any], quantize: str | None = None) -> "Sizes | None":
        """None for an architecture that does not describe itself as a transformer does."""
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
    """Of a hub model, a folder or an earlier run's model. An adapter counts as its base."""
    if (name := saved_model(value)) is None:
        return None
    if adapter := adapter_in(name) if Path(name).is_dir() else None:
        base = base_of(adapter)
        return Sizes.of(read_config(flag, base.name), base.quantize)
    return Sizes.of(read_config(flag, name))


def _find(config: Mapping[str, Any], name: str) -> Any:
    return next((config[key] for key in _SPELLINGS[name] if config.get(key)), None)


def _positions(config: Mapping[str, Any]) -> int:
    """The rows of a learned table of positions."""
    is_rotary = any("rope" in name or "rotary" in name for name in config)
    is_relative = config.get("position_biased_input") is False or "relative_attention_num_buckets" in config
    return 0 if is_rotary or is_relative else config.get("max_position_embeddings") or config.get("n_positions") or 0


def _tower(config: Mapping[str, Any]) -> int:
    """The weights of a vision encoder that is loaded with the language model."""
    width, layers = _find(config, "width") or 0, _find(config, "layers") or 0
    return int(layers * width * (4 * width + 2 * (_find(config, "inner") or 4 * width)))

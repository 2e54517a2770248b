"""A tiny random model of each family that people tune. All share one tokenizer, trained on the built-in samples."""

from functools import cache

import tiny_models
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer, processors

_IDS = {"vocab_size": 608, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "initializer_range": 0.08,
}
_GROUPED = _LAYERS | {"num_key_value_heads": 2}
_WINDOWED = _GROUPED | {"head_dim": 8, "sliding_window": 12, "query_pre_attn_scalar": 8}
_GEMMA3 = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 0]},
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

CAUSAL = {
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 12},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED | {"head_dim": 16},
    "qwen3_5_text": _GROUPED | _HYBRID,
    "gemma2": _WINDOWED | {"final_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA3,
    "gemma3": {
        "text_config": _GEMMA3 | _IDS,
        "vision_config": _VISION | {"image_size": 16, "patch_size": 8},
        "mm_tokens_per_image": 4,
        **{f"{name}_token_index": 605 + number for number, name in enumerate(("boi", "eoi", "image"))},
    },
    "phi3": _GROUPED | {"original_max_position_embeddings": 256},
    "opt": {name: value for name, value in _LAYERS.items() if name not in ("intermediate_size", "initializer_range")}
    | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.08},
    "olmo2": _GROUPED,
    "granite": _GROUPED | {"logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
SEQ2SEQ = {
    "t5": {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": {"d_model": 32, "max_position_embeddings": 256, "decoder_start_token_id": 2, "init_std": 0.08}
    | {
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {"layers": 2, "ffn_dim": 64, "attention_heads": 4}.items()
    },
}
ENCODERS = {
    "modernbert": _LAYERS | {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 8},
    "deberta-v2": _LAYERS
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "share_att_key": True}
    | {"norm_rel_ebd": "layer_norm", "position_biased_input": False, "pooler_hidden_size": 32},
    "xlm-roberta": _LAYERS | {"max_position_embeddings": 258},
}
ALL = CAUSAL | SEQ2SEQ | ENCODERS


@cache
def _trained():
    trained = ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<mask>"]
    trained.train_from_iterator(tiny_models._texts(), vocab_size=600, special_tokens=special, show_progress=False)
    return trained._tokenizer.to_str()


def _tokenizer(family):
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(_trained())
    if family not in CAUSAL:
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        pad_token="<pad>",
        eos_token="</s>",
        mask_token="<mask>",
        model_input_names=["input_ids", "attention_mask"],
    )


def config(family, **changes):
    return transformers.AutoConfig.for_model(family, **({} if family == "gemma3" else _IDS) | ALL[family] | changes)


def auto_class(family):
    kind = "CausalLM" if family in CAUSAL else "Seq2SeqLM" if family in SEQ2SEQ else "MaskedLM"
    return getattr(transformers, f"AutoModelFor{kind}")


def build(family, folder, dtype=torch.float32, **changes):
    """Save the family's model and tokenizer in the folder, and return its absolute path."""
    from pathlib import Path

    torch.manual_seed(0)
    auto_class(family).from_config(config(family, **changes)).to(dtype).save_pretrained(folder)
    _tokenizer(family).save_pretrained(folder)
    return str(Path(folder).absolute())

"""Randomly initialised models with tokenizers trained on the built-in samples: quick, and no download."""

import json

import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

from nbtrain.data import samples


def _texts():
    trips = [" ".join(tokens) for tokens in samples.make("trips")["tokens"]]
    return [*samples.make("reviews")["text"], *samples.make("fables")["text"], *trips]


def _save(folder, model_class, config, tokenizer):
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def bert(folder):
    words = {
        word for text in _texts()[:4600] for word in "".join(c if c.isalpha() else " " for c in text.lower()).split()
    }
    words |= {"flew", "from", "monday", "train", "late", "walked", "met", "market", "nobody", "told", "in", "ferry"}
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted({*words, *letters, *'.,;:?"'}),
        *(f"##{c}" for c in letters),
    ]
    tokenizer = transformers.BertTokenizer(vocab={piece: number for number, piece in enumerate(pieces)})
    config = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.08,
    )
    return _save(folder, transformers.BertForMaskedLM, config, tokenizer)


def _byte_tokenizer():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(_texts(), vocab_size=600, special_tokens=["<|endoftext|>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|endoftext|>", bos_token="<|endoftext|>"
    )


def sentence_encoder(folder, bert, *, is_blind=False):
    """The tiny BERT, declared to be a sentence encoder. A blind one gives every word the same vector."""
    model = transformers.AutoModel.from_pretrained(bert)
    if is_blind:
        model.get_input_embeddings().weight.data.zero_()
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(folder)
    (folder / "pooling").mkdir()
    (folder / "pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    (folder / "modules.json").write_text('[{"type": "sentence_transformers.models.Pooling", "path": "pooling"}]')
    return str(folder)


def gpt2(folder):
    config = transformers.GPT2Config(
        vocab_size=600, n_embd=32, n_layer=2, n_head=2, n_positions=256, bos_token_id=0, eos_token_id=0
    )
    return _save(folder, transformers.GPT2LMHeadModel, config, _byte_tokenizer())


def llama(folder):
    config = transformers.LlamaConfig(
        vocab_size=600, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        max_position_embeddings=256, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    return _save(folder, transformers.LlamaForCausalLM, config, _byte_tokenizer())


def timm_model(folder, architecture):
    import timm
    from safetensors.torch import save_model

    torch.manual_seed(0)
    model = timm.create_model(architecture)
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 160, 160))  # Gives batch norm some statistics.
    save_model(model, str(folder / "model.safetensors"))
    (folder / "config.json").write_text(
        json.dumps(
            {"architecture": architecture, "num_classes": model.num_classes, "pretrained_cfg": model.pretrained_cfg}
        )
    )
    return str(folder)


def image_encoder(folder):
    config = transformers.Dinov2Config(
        hidden_size=48, num_hidden_layers=2, num_attention_heads=2, image_size=32, patch_size=8, initializer_range=0.1
    )
    processor = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size={"height": 32, "width": 32})
    return _save(folder, transformers.Dinov2Model, config, processor)

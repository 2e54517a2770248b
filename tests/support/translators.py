"""Multilingual translators with random weights, and tokenizers of each family's own class."""

import io
import json

import sentencepiece
import torch
import transformers
from inputs import PHRASES
from tokenizers import SentencePieceBPETokenizer

from nbtrain.data import samples

_TEXTS = [*PHRASES["en"][:500], *PHRASES["de"][:500], *samples.make("fables")["text"][:300]]
_SHAPE = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
_SIZES = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in _SHAPE.items()}
_SIZES |= {"d_model": 32, "max_position_embeddings": 64, "scale_embedding": True, "init_std": 0.1, "dropout": 0.0}
_SIZES |= {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0, "attention_dropout": 0.0}
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]


def _pieces(kind):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_TEXTS),
        model_writer=model,
        model_type=kind,
        vocab_size=500,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scored = [(pieces.id_to_piece(number), pieces.get_score(number)) for number in range(3, len(pieces))]
    return model.getvalue(), [*((name, 0.0) for name in _SPECIAL), *scored]


def nllb(folder):
    trained = SentencePieceBPETokenizer()
    trained.train_from_iterator(_TEXTS, vocab_size=500, special_tokens=_SPECIAL, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    tokenizer = transformers.NllbTokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    return transformers.M2M100Config(vocab_size=len(tokenizer) + 2, **_SIZES), tokenizer


def m2m100(folder):
    serialised, scored = _pieces("bpe")
    (folder / "sentencepiece.bpe.model").write_bytes(serialised)
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, (piece, _) in enumerate(scored)}))
    tokenizer = transformers.M2M100Tokenizer(str(folder / "vocab.json"), str(folder / "sentencepiece.bpe.model"))
    return transformers.M2M100Config(vocab_size=len(scored) + 108, **_SIZES), tokenizer


def mbart50(folder):
    tokenizer = transformers.MBart50Tokenizer(vocab=_pieces("unigram")[1][1:])  # It skips SentencePiece's own three.
    return transformers.MBartConfig(vocab_size=len(tokenizer), **_SIZES), tokenizer


def mbart25(folder):
    tokenizer = transformers.MBartTokenizer(vocab=_pieces("unigram")[1])
    return transformers.MBartConfig(vocab_size=len(tokenizer), **_SIZES), tokenizer


def saved(family, folder):
    folder.mkdir()
    config, tokenizer = family(folder)
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)

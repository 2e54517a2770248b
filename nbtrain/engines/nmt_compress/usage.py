"""The code with which each export of this engine is used."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbtrain.engines.nmt_compress.files import VECTOR_FORMATS
from nbtrain.models.exports.snippets import Usage, loading_code, packages_of, through_nbtrain

_SENTENCE = "The dog sees the cat."
_SENTENCEPIECE = """\
import sentencepiece

source = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer/source.spm")
target = sentencepiece.SentencePieceProcessor(f"{folder}/tokenizer/target.spm")

def encode(text):
    return [*source.encode(text, out_type=str), "</s>"]

def decode(pieces):
    return target.decode([piece for piece in pieces if piece != "<unk>"]).replace("\\u2581", " ")
"""
_TOKENIZERS = """\
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file(f"{folder}/tokenizer/tokenizer.json")

def encode(text):
    return tokenizer.encode(text).tokens

def decode(pieces):
    return tokenizer.decode([tokenizer.token_to_id(piece) for piece in pieces])
"""


def usage_of(export: Path, format: str, notes: Mapping[str, Any]) -> Usage:
    """`notes` are the model's own."""
    if format in VECTOR_FORMATS:
        return Usage("NumPy", ("numpy",), _matrix(format), 0)
    if format == "compact":
        return through_nbtrain("king", None) if "words" in notes else through_nbtrain(_SENTENCE, "translation")
    text = f"{notes['prefix']!r} + text" if notes["prefix"] else "text"
    beams, stretch = notes["num_beams"], notes["stretch"]
    if format == "transformers":
        ids = "ids[2:]" if notes.get("writes_mark") else "ids"  # M2M-100's tokenizer does not skip a language's token.
        code = f"""{loading_code(export, format, "AutoModelForSeq2SeqLM", False)}
def translate(text):
    inputs = tokenizer({text}, truncation=True, return_tensors="pt").to(model.device)
    most = min(int({stretch!r} * inputs["input_ids"].shape[1]) + 10, 511)
    [ids] = model.generate(**inputs, num_beams={beams}, max_new_tokens=most, max_length=None)
    return " ".join(tokenizer.decode({ids}, skip_special_tokens=True, clean_up_tokenization_spaces=False).split())

def predict(texts):
    return [translate(text) for text in texts]
"""
        return Usage("transformers", (*packages_of(format), "sentencepiece"), code, _SENTENCE, "translation")
    has_pieces, mark = (export / "tokenizer" / "source.spm").exists(), notes.get("writes_mark") and notes["tgt_mark"]
    given = f"[pieces], [[{mark!r}]]" if mark else "[pieces]"
    reading = _SENTENCEPIECE if has_pieces else _TOKENIZERS
    if (export / "tokenizer" / "sentencepiece.bpe.model").exists() and not (
        export / "tokenizer" / "tokenizer.json"
    ).exists():
        reading = re.sub(r"(source|target)\.spm", "sentencepiece.bpe.model", _SENTENCEPIECE)  # M2M-100.
        reading, has_pieces = reading.replace("[*source", f"[{notes['src_mark']!r}, *source"), True
    code = f"""\
import ctranslate2
{reading}
translator = ctranslate2.Translator(folder)

def translate(text):
    pieces = encode({text})
    most = min(int({stretch!r} * len(pieces)) + 10, 511)
    [result] = translator.translate_batch({given}, beam_size={beams}, max_decoding_length=most)
    return " ".join(decode(result.hypotheses[0]{"[1:]" if mark else ""}).split())

def predict(texts):
    return [translate(text) for text in texts]
"""
    packages = ("ctranslate2", "sentencepiece" if has_pieces else "tokenizers")
    return Usage("CTranslate2", packages, code, _SENTENCE, "translation", tags=["ctranslate2"])


def _matrix(format: str) -> str:
    loading = 'matrix = np.load(f"{folder}/embeddings.npy")  # words.txt has the word of each row.'
    if format != "npy":
        loading = f"""\
with open(f"{{folder}}/embeddings.txt", encoding="utf-8", newline="\\n") as file:
    lines = [line.rstrip("\\n").split(" ") for line in file]{"[1:]" if format == "word2vec" else ""}
width = min(map(len, lines)) - 1
words, matrix = [" ".join(line[:-width]) for line in lines], np.array([line[-width:] for line in lines], dtype=float)"""
    return f"import numpy as np\n\n{loading}\n\ndef predict(rows):\n    return matrix[np.mod(rows, len(matrix))]\n"

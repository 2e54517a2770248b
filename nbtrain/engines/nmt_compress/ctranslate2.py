"""A translator in CTranslate2: convert it, and translate with it."""

import copy
import dataclasses
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.core.files import read_json, write_json
from nbtrain.data.sources import Source
from nbtrain.engines.nmt_compress.data import require_sentences
from nbtrain.engines.nmt_compress.options import ENGINE_NAME
from nbtrain.engines.nmt_compress.sentences import SentencePredictor
from nbtrain.engines.nmt_compress.translator import Spec, Translator
from nbtrain.models.folders import read_notes, write_notes
from nbtrain.models.tokenizers import load_tokenizer

_BATCH_ROWS, _SORTED_ROWS = 32, 2048
_NAMES = {
    "num_beams": "beam_size",
    "max_new_tokens": "max_decoding_length",
    "min_new_tokens": "min_decoding_length",
    **{name: name for name in ("length_penalty", "repetition_penalty", "no_repeat_ngram_size")},
}
"""transformers' decoding settings, as CTranslate2 calls them."""


def _library() -> Any:
    if importlib.util.find_spec("ctranslate2") is None:
        raise InputError("This needs CTranslate2, which is not installed. Run: pip install ctranslate2")
    return importlib.import_module("ctranslate2")


def convert(translator: Translator, folder: Path, quantization: str) -> None:
    converter, plain = _library().converters.TransformersConverter, translator.plain()
    config, tokenizer = plain.model.config, plain.tokenizer
    if config.model_type == "mbart":  # transformers no longer saves what the converter asks for.
        config.normalize_before = True
    with tempfile.TemporaryDirectory() as scratch:
        plain.save(Path(scratch))
        try:
            conversion = converter(scratch)
            if plain.spec.tgt_mark:
                conversion.load_tokenizer = lambda *_, **__: _naming_every_row(tokenizer, config.vocab_size)
            spec = conversion._load()
            spec.validate()
            if quantization.startswith("int8"):
                spec.optimize(quantization.partition("_")[2] or "float32")
                _library().specs.model_spec.visit_spec(spec, _quantize)
            else:
                spec.optimize(quantization)
            folder.mkdir(parents=True, exist_ok=True)
            spec.save(str(folder))
        except (ValueError, AttributeError, RuntimeError) as error:
            raise InputError(f"CTranslate2 could not convert the model: {error}") from error
    # CTranslate2 cannot read the null that it writes for a token that the tokenizer does without.
    settings = read_json(folder / "config.json")
    settings |= {name: settings.get(name) or settings["eos_token"] for name in ("unk_token", "bos_token")}
    if plain.spec.tgt_mark:
        settings["decoder_start_token"] = tokenizer.convert_ids_to_tokens(config.decoder_start_token_id)
    write_json(folder / "config.json", settings)
    # Its own config.json takes the place of transformers', so the tokenizer gets a folder.
    tokenizer.save_pretrained(folder / "tokenizer")
    write_notes(folder, ENGINE_NAME, dataclasses.asdict(translator.spec))


def _quantize(layer: Any, path: str, variable: Any) -> None:
    name, specs = path.rpartition("/")[2], _library().specs.model_spec
    if hasattr(layer, f"{name}_scale") and isinstance(variable, specs.Variable):  # A tied weight is only a name.
        weight, scale = _int8_rows(variable.to("float32").numpy())
        setattr(layer, name, specs.NumpyVariable(weight))
        setattr(layer, f"{name}_scale", specs.NumpyVariable(scale))


def _int8_rows(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights, and what each row was multiplied by.

    A processor without VNNI multiplies two neighbours by inputs of up to 255 and adds them in 16 bits. So no
    neighbours may add up to more than 128, as they can with CTranslate2's own scales.
    """
    largest = np.maximum(np.abs(weight).max(1), np.abs(weight[:, 1:] + weight[:, :-1]).max(1, initial=0))
    scale = (127 / np.maximum(largest, 1e-12)).astype(np.float32)
    return np.rint(weight * scale[:, None]).astype(np.int8), scale


def _naming_every_row(tokenizer: Any, rows: int) -> Any:
    """Return the converter lists a tokenizer's vocabulary, from which M2M-100's leaves out its languages."""
    names: dict[str, int] = {}
    for row, name in enumerate(tokenizer.convert_ids_to_tokens(list(range(rows)))):
        names[f"madeupword{row}" if name is None or name in names else name] = row
    whole = copy.copy(tokenizer)
    whole.get_vocab, whole.num_madeup_words = lambda: names, 0
    return whole


def _on_gpu(folder: Path, token: str) -> Any:
    """Return a translator that has worked on the GPU, or None.

    CTranslate2 loads cuBLAS only at its first translation, and may want another release than torch has brought.
    """
    try:
        translator = _library().Translator(str(folder), "cuda", intra_threads=1)
        translator.translate_batch([[token]], beam_size=1, max_decoding_length=2)
    except (RuntimeError, ValueError) as error:
        print(f"CTranslate2 cannot use the GPU: {error}", flush=True)
        return None
    return translator


class Converted:
    def __init__(self, folder: Path, device: str = "cpu") -> None:
        library, notes = _library(), read_notes(folder, ENGINE_NAME)
        self.tokenizer = load_tokenizer(str(folder / "tokenizer"), False)
        self.spec = Spec.load(folder)
        self.most_pieces = min(self.tokenizer.model_max_length, 1024)
        self._lacks_prefix = not notes and "T5" in type(self.tokenizer).__name__
        on_gpu = _on_gpu(folder, self.tokenizer.eos_token) if device.startswith("cuda") else None
        self.device = "cuda" if on_gpu else "cpu"
        # A sentence's matrices are too small to share among threads, so each core takes batches of its own.
        self.native = on_gpu or library.Translator(
            str(folder), "cpu", inter_threads=torch.get_num_threads(), intra_threads=1
        )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        given = [self.spec.prefix + text for text in texts]
        return list(self.tokenizer(given, split_special_tokens=True, verbose=False)["input_ids"]) if given else []

    def translate(self, texts: Sequence[str], between: Callable[[], None] = lambda: None, **settings: Any) -> list[str]:
        """The settings are CTranslate2's. `between` is called before each run of batches."""
        if self._lacks_prefix:
            raise InputError("This export does not say what its T5 model is to be told. Export it again.")
        translations = []
        for start in range(0, len(texts), _SORTED_ROWS):
            between()
            try:
                translations += self._translate(texts[start : start + _SORTED_ROWS], settings)
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"CTranslate2 could not translate this: {str(error).splitlines()[0]}") from None
        return translations

    def _translate(self, texts: Sequence[str], settings: dict[str, Any]) -> list[str]:
        tokenizer, spec = self.tokenizer, self.spec
        pending: dict[Any, Any] = {}
        rows = self.encode(texts)
        order = sorted((row for row, text in enumerate(texts) if text), key=lambda row: len(rows[row]))
        for batch in (order[start : start + _BATCH_ROWS] for start in range(0, len(order), _BATCH_ROWS)):
            longest = min(int(spec.stretch * len(rows[batch[-1]])) + 10, self.most_pieces - 1)
            usual = {"beam_size": spec.num_beams, "max_decoding_length": longest}
            results = self.native.translate_batch(
                [tokenizer.convert_ids_to_tokens(rows[row]) for row in batch],
                [[spec.tgt_mark]] * len(batch) if spec.writes_mark else None,
                asynchronous=True,
                max_input_length=0,
                **usual | settings,
            )
            pending |= dict(zip(batch, results, strict=True))
        translations = [""] * len(texts)
        for row, result in pending.items():
            ids = tokenizer.convert_tokens_to_ids(result.result().hypotheses[0][spec.writes_mark :])
            decoded = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            translations[row] = " ".join(decoded.split())
        return translations


class ConvertedPredictor(SentencePredictor):
    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._converted = Converted(folder)
        self.src, self.tgt = self._converted.spec.src, self._converted.spec.tgt

    def require_short(self, source: Source, index: pd.Index, texts: list[str]) -> None:
        require_sentences(source, index, self._converted.encode(texts), self._converted.most_pieces)

    def embed(self, source: Source) -> np.ndarray:
        raise InputError('CTranslate2 gives no vectors. For those, export with format="compact".')

    def export(self, folder: Path) -> None:
        raise InputError("This is an export already. Copy its folder.")

    def native(self) -> Any:
        return self._converted.native

    def playground(self) -> dict[str, Any]:
        return {"mode": "predict", "fields": [self.src]}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        yield {"result": {"headline": self.translate(texts[:1], {})[0]}}

    def translate(self, texts: list[str], decoding: dict[str, Any]) -> list[str]:
        for name in decoding.keys() - _NAMES.keys():
            raise InputError(
                f"CTranslate2 has no setting {name}.{did_you_mean(name, _NAMES)} It has {listing(_NAMES)}."
            )
        given = {_NAMES[name]: value for name, value in decoding.items() if value is not None}
        return self._converted.translate(texts, lambda: self.check_cancelled(), **given)

"""Use a translator, compressed or not."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.nmt_compress.compress import compact
from nbtrain.engines.nmt_compress.compress.codes import Coded
from nbtrain.engines.nmt_compress.compress.storage import weight_bytes
from nbtrain.engines.nmt_compress.ctranslate2 import convert
from nbtrain.engines.nmt_compress.data import require_sentences, sides
from nbtrain.engines.nmt_compress.sentences import SentencePredictor
from nbtrain.engines.nmt_compress.translator import Translator
from nbtrain.engines.nmt_compress.vectors.predict import write_vectors
from nbtrain.engines.nmt_compress.vectors.readers import Vectors
from nbtrain.engines.nmt_compress.views import differences
from nbtrain.models.folders import copy_model, make_portable
from nbtrain.models.generation import Decoding, seeded
from nbtrain.training.ranks import torch_device
from nbtrain.training.results import held_rows


class TranslationPredictor(SentencePredictor):
    def __init__(self, model: str, device: str, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._folder, self._translator = Path(model), Translator.load(model, torch_device(device))
        self.src, self.tgt = self._translator.spec.src, self._translator.spec.tgt

    @torch.no_grad()
    def embed(self, source: Source) -> np.ndarray:
        """Return the mean of the encoder's states over each sentence."""
        translator = self._translator
        sources = translator.encode(self.sentences(source)[0])
        vectors = np.zeros((len(sources), translator.model.config.d_model), dtype=np.float32)
        for rows in translator.batches(sources, 1):
            self.check_cancelled()
            inputs = translator.inputs([sources[row] for row in rows])
            mask = inputs["attention_mask"][..., None]
            vectors[rows] = ((translator.model.get_encoder()(**inputs)[0] * mask).sum(1) / mask.sum(1)).cpu().numpy()
        return vectors

    def export(
        self, folder: Path, format: str | None = None, quantization: str = "int8", dtype: str = "float32"
    ) -> None:
        """By default a compressed variant stays compact. `quantization` is CTranslate2's."""
        translator, is_base = self._translator, self._translator.spec.recipe == "base"
        format = format or ("transformers" if is_base else "compact")
        if format == "compact":
            copy_model(self._folder, folder)
        elif format == "transformers":
            plain = translator.plain()
            plain.model.to(getattr(torch, dtype))
            plain.save(folder)
            make_portable(folder)
        elif format == "ctranslate2":
            convert(translator, folder, quantization)
        else:
            write_vectors(folder, format, *self._word_vectors())

    def vectors_at(self, rows: list[int]) -> np.ndarray:
        """Return some rows' vectors, for checking an export of the embedding. Rows beyond the last wrap around."""
        matrix = self._word_vectors()[0].matrix
        return np.asarray(matrix[np.mod(rows, len(matrix))])

    def native(self) -> Any:
        return self._translator.model

    def playground(self) -> dict[str, Any]:
        spec = self._translator.spec
        start = {"strategy": "default", "num_beams": max(spec.num_beams, 2)}  # A student may take fewer beams.
        without = ["num_return_sequences", "min_new_tokens", "max_new_tokens"]
        held = held_rows(self._folder)
        starter = min(sides(held)[0][:50], key=lambda text: abs(len(text) - 50)) if len(held) else ""
        return {"mode": "translate", "starter": starter, "controls": {"start": start, "without": without}}

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """A second text is another variant's translation, against which the differences are marked."""
        translator, source = self._translator, Source("The text", frame=pd.DataFrame({"0": texts[:1]}))
        [sentence], began = self.sentences(source)[0], time.perf_counter()
        [translation] = self.answers(source, **decoding and {"num_beams": 1} | decoding)["prediction"]
        result = {"text": translation, "seconds": time.perf_counter() - began, "name": translator.spec.recipe}
        result |= {"bytes": weight_bytes(self._folder), "marked": texts[1:] and differences(texts[1], translation)}
        yield {"translation": result}
        ids = translator.encode([sentence])[0], translator.encode([translation], target=True)[0]
        yield {"attention": translator.attention(*ids)}

    def _word_vectors(self) -> tuple[Vectors, Coded | None]:
        layer, tokenizer = compact.input_table(self._translator.model), self._translator.tokenizer
        words = tokenizer.convert_ids_to_tokens(list(range(min(layer.num_embeddings, len(tokenizer)))))
        coded = (
            Coded(layer.codes()[: len(words)].cpu(), layer.books.detach().cpu()) if hasattr(layer, "codes") else None
        )
        return Vectors(words, layer.weight.detach().cpu().numpy()[: len(words)]), coded

    def require_short(self, source: Source, index: pd.Index, texts: list[str]) -> None:
        require_sentences(source, index, self._translator.encode(texts), self._translator.most_pieces)

    def translate(self, texts: list[str], decoding: dict[str, Any]) -> list[str]:
        checked = Decoding.checked(decoding)
        if checked.get("num_return_sequences", 1) > 1:
            raise InputError("There is one translation for each sentence. Leave out num_return_sequences.")
        if checked.get("do_sample"):
            checked = checked.with_defaults(num_beams=1)
        with seeded(checked.seed, self._translator.model.device):
            return self._translator.translate(texts, between=lambda: self.check_cancelled(), **checked.settings)

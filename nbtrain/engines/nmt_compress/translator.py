"""A model with its tokenizer: translate, load and save."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from nbtrain.core.errors import InputError
from nbtrain.engines.nmt_compress.compress import compact, storage
from nbtrain.engines.nmt_compress.options import ENGINE_NAME, Recipe
from nbtrain.models import loading, seq2seq
from nbtrain.models.folders import read_notes, write_notes
from nbtrain.models.generation import Decoding
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.tokens import batches_by_tokens

_BATCH_TOKENS, _BATCH_ROWS, _ATTENTION_PIECES = 8000, 512, 40

# The tokenizer never uses what it asks for.
warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")


@dataclasses.dataclass(frozen=True)
class Spec:
    src: str
    tgt: str
    prefix: str = ""
    num_beams: int = 4
    stretch: float = 2.0
    """A translation ends at this many times its source's pieces, and ten more."""
    recipe: str = "base"
    src_mark: str = ""
    tgt_mark: str = ""
    """A multilingual model's tokens for the two languages."""
    writes_mark: bool = False
    """Whether a translation begins with `tgt_mark`."""

    @classmethod
    def load(cls, folder: Path) -> "Spec":
        return cls(**read_notes(folder, ENGINE_NAME) or {"src": "source", "tgt": "target"})


@dataclasses.dataclass
class Translator:
    model: Any
    tokenizer: Any
    spec: Spec

    @classmethod
    def load(cls, folder: str, device: torch.device | str = "cpu", dropout: float | None = None) -> "Translator":
        """Load a folder that `save` wrote, or any model of our families."""
        config = load_config(folder, False)
        if config.model_type not in ("marian", "t5", "mt5", "m2m_100", "mbart"):
            raise InputError(
                f"{folder} is a {config.model_type} model. "
                "Give a Marian, T5, NLLB, M2M-100 or mBART one, such as google-t5/t5-small."
            )
        if dropout is not None:
            setattr(config, "dropout_rate" if "t5" in config.model_type else "dropout", dropout)
        spec = Spec.load(Path(folder))
        if (Path(folder) / storage.COMPACT).exists():
            model = AutoModelForSeq2SeqLM.from_config(config, dtype="float32")
            model.generation_config = GenerationConfig.from_pretrained(folder)
            stored, described = storage.read(Path(folder))
            if described["untied"]:
                model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
            compact.restore(model, stored, Recipe.parse(spec.recipe))
        else:
            model = loading.load_model(AutoModelForSeq2SeqLM, folder, config, False)
        return cls(model.to(device).eval(), load_tokenizer(folder, False), spec)

    def save(self, folder: Path, stored: storage.Tensors | None = None) -> None:
        """Save in the compact format if given what to store, and otherwise in transformers' own."""
        if stored is None:
            self.model.save_pretrained(folder)
        else:
            storage.write(folder, stored, {"untied": "lm_head" in compact.vocabulary_tables(self.model)})
            self.model.config.save_pretrained(folder)
            self.model.generation_config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        write_notes(folder, ENGINE_NAME, dataclasses.asdict(self.spec))

    def copy(self) -> "Translator":
        return Translator(copy.deepcopy(self.model).eval(), self.tokenizer, self.spec)

    def plain(self) -> "Translator":
        """Return the same translator with ordinary embeddings, at full size."""
        plain = self.copy()
        compact.remove_codes(plain.model)
        plain.spec = dataclasses.replace(self.spec, recipe="base")
        return plain

    @property
    def most_pieces(self) -> int:
        return min(length_limit(self.model.config, self.tokenizer), 1024)

    def encode(self, texts: Sequence[str], *, target: bool = False) -> list[list[int]]:
        if not texts:
            return []
        if target and self.spec.tgt_mark:
            mark, end = self.tokenizer.convert_tokens_to_ids([self.spec.tgt_mark, self.tokenizer.eos_token])
            rows = self.tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
            return [[*[mark] * self.spec.writes_mark, *ids, end] for ids in rows["input_ids"]]
        given = {"text_target": list(texts)} if target else {"text": [self.spec.prefix + text for text in texts]}
        # A sentence that mentions </s> or <pad> is still only a sentence.
        encoded = self.tokenizer(**given, return_attention_mask=False, split_special_tokens=True, verbose=False)
        return list(encoded["input_ids"])

    def clipped(self, rows: Sequence[Sequence[int]]) -> list[list[int]]:
        most = self.most_pieces
        ending = 2 if self.spec.tgt_mark and not self.spec.writes_mark else 1
        return [list(row) if len(row) <= most else [*row[: most - ending], *row[-ending:]] for row in rows]

    def batches(self, sources: Sequence[Sequence[int]], beams: int, most_rows: int | None = None) -> list[np.ndarray]:
        lengths = np.array([len(row) for row in sources])
        return batches_by_tokens(lengths, _BATCH_TOKENS // beams, most_rows or max(_BATCH_ROWS // beams, 1))

    def inputs(self, sources: Sequence[Sequence[int]]) -> dict[str, torch.Tensor]:
        return seq2seq.source_inputs(self.model, sources)

    def generate(self, sources: Sequence[Sequence[int]], **decoding: Any) -> list[list[int]]:
        """Return one batch's translations as ids, through the end mark."""
        limits = [
            min(decoding.get("max_new_tokens") or int(self.spec.stretch * len(row)) + 10, self.most_pieces - 1)
            for row in sources
        ]
        settings = {"num_beams": self.spec.num_beams, "max_length": None} | decoding | {"max_new_tokens": max(limits)}
        rows = seq2seq.generate_ids(self.model, sources, Decoding(settings))
        return [row[:limit] for row, limit in zip(rows, limits, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(
            self.tokenizer.decode(
                ids[self.spec.writes_mark :], skip_special_tokens=True, clean_up_tokenization_spaces=False
            ).split()
        )

    def translate(
        self,
        texts: Sequence[str],
        *,
        between: Callable[[], None] = lambda: None,
        most_rows: int | None = None,
        **decoding: Any,
    ) -> list[str]:
        """`between` is called before each batch."""
        sources, translations = self.clipped(self.encode(texts)), [""] * len(texts)
        for rows in self.batches(sources, decoding.get("num_beams", self.spec.num_beams), most_rows):
            between()
            for row, ids in zip(rows, self.generate([sources[row] for row in rows], **decoding), strict=True):
                translations[row] = self.decode(ids)
        return translations

    def attention(self, source: Sequence[int], translation: Sequence[int]) -> dict[str, Any]:
        """Return where each piece of the translation looked in the source."""
        source, translation = source[:_ATTENTION_PIECES], translation[:_ATTENTION_PIECES]
        return seq2seq.cross_attention(self.model, self.tokenizer, source, translation)

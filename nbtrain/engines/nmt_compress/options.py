"""The options of %nmt_compress: its flags, the recipes of --compress, and the sizes of a new model."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from nbtrain.core.errors import InputError, did_you_mean
from nbtrain.core.options import Choice, Integer, Names, Number, Text, flag_of, option, redeclared
from nbtrain.data.sources import File, Source
from nbtrain.engines.nmt_compress.readers import ParallelData, ParallelDataOrFraction
from nbtrain.training.options import Model
from nbtrain.training.torch_options import PretrainedOptions, TorchOptions

ENGINE_NAME = "nmt_compress"
"""As a model's nbtrain.json gives it."""
ROW, TABLE = "variant.json", "variants.json"
"""A stage's own metrics, and the comparison of all."""
VECTOR_FORMATS = ("glove", "word2vec", "npy")
FORMATS = ("compact", "transformers", "ctranslate2", *VECTOR_FORMATS)
SWAPPED = "swapped"
"""The folder of a variant before any recovery."""
METRICS = ("bleu", "chrf", "loss")
FROM_SCRATCH = ("size", "spm", "spm_type", "vocab_size", "character_coverage", "spm_sentences")


@dataclass(frozen=True)
class Recipe:
    codes: tuple[int, int] | None = None
    """Codebooks, and vectors in each."""
    prune: float = 0.0
    int8: bool = False
    int4: bool = False
    distill: int = 0
    """The student's decoder layers."""
    trim: bool = False

    def __post_init__(self) -> None:
        if self.int8 and self.int4:
            raise ValueError("cannot have int8 and int4 in one variant. Separate variants with commas.")

    @property
    def recovers(self) -> bool:
        """Say whether it trains."""
        return bool(self.codes or self.prune or self.int4 or self.distill)

    @classmethod
    def parse(cls, text: str) -> "Recipe":
        parts: dict[str, Any] = {}
        for part in text.lower().replace(" ", "").split("+"):
            # A dash stands for the colon in the names of stages and folders.
            method, _, setting = re.sub("^([a-z]+)-", r"\1:", part).partition(":")
            if method in parts:
                raise ValueError(f"{text} has {method} twice. Separate variants with commas.")
            if method not in _SETTINGS:
                raise ValueError(
                    f"has no method {method!r}.{did_you_mean(method, _SETTINGS)} "
                    "Write distill:1, trim, codes:32x16, prune:0.8, int8 or int4, with + to combine them."
                )
            parts[method] = _SETTINGS[method](setting)
        return cls(**parts)

    @property
    def name(self) -> str:
        codes = self.codes and f"codes:{self.codes[0]}x{self.codes[1]}"
        shape = (self.trim and "trim", self.distill and f"distill:{self.distill}")
        parts = (*shape, codes, self.prune and f"prune:{self.prune:g}", self.int8 and "int8", self.int4 and "int4")
        return "+".join(part for part in parts if part) or "base"


def _codes(setting: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,3})[x×*](\d{1,3})", setting)
    books, size = (int(match[1]), int(match[2])) if match else (0, 0)
    if not books or size not in (2, 4, 8, 16, 32, 64, 128, 256) or books * size > 8192:
        raise ValueError(
            f"codes:{setting} will not do. Write codebooks x vectors, as in codes:32x16. "
            "The second is a power of two up to 256, and their product is 8,192 at most."
        )
    return books, size


def _share(setting: str) -> float:
    match = re.fullmatch(r"(\d*\.?\d+)(%?)", setting)
    share = float(match[1]) / (100 if match[2] else 1) if match else 0
    if not 0.001 <= share <= 0.999:
        raise ValueError(f"prune:{setting} will not do. Give the share of weights to remove, as in prune:0.8.")
    return float(f"{share:g}")


def _layers(setting: str) -> int:
    if not re.fullmatch(r"[1-9]\d?", setting):
        raise ValueError(f"distill:{setting} will not do. Give the student's decoder layers, as in distill:1.")
    return int(setting)


def _switch(method: str, setting: str) -> bool:
    if setting:
        raise ValueError(f"{method} takes no setting.")
    return True


_SETTINGS: dict[str, Callable[[str], Any]] = {"codes": _codes, "prune": _share, "distill": _layers}
_SETTINGS |= {method: partial(_switch, method) for method in ("int8", "int4", "trim")}


class Recipes(Names):
    def convert(self, value: Any) -> list[str]:
        texts = [text for text in super().convert(value) if text.strip().lower() not in ("none", "base", "")]
        return list(dict.fromkeys(Recipe.parse(text).name for text in texts))

    def suggestions(self) -> tuple[str, ...]:
        return ("distill:1", "trim", "codes:32x16", "codes:64x16", "prune:0.8", "int8", "int4", "none")


def export_format(folder: Path) -> str | None:
    """Return the format of an export that is another program's files, which transformers cannot read."""
    if (folder / "model.bin").exists() and (folder / "tokenizer").is_dir():
        return "ctranslate2"
    is_matrix = any((folder / f"embeddings.{suffix}").exists() for suffix in ("txt", "npy"))
    return "vectors" if is_matrix and not any(folder.glob("*.safetensors")) else None


@dataclass(frozen=True, kw_only=True)
class NmtOptions(PretrainedOptions):
    naming_options = ("src", "tgt")

    data: Source = redeclared(
        TorchOptions,
        "data",
        type=ParallelData(),
        help="A prefix such as corpus/train for train.en and train.de, or a table of pairs, or sample:phrases.",
    )
    eval: Source | float | None = redeclared(TorchOptions, "eval", type=ParallelDataOrFraction())
    test: Source | None = redeclared(TorchOptions, "test", type=ParallelData(splits=("test",)))
    src: str | None = option(None, Text("COLUMN"), "The source's file suffix or column.", group="Data")
    tgt: str | None = option(None, Text("COLUMN"), "The target's file suffix or column.", group="Data")
    max_length: int = option(
        128, Integer(min=4, max=512), "Leave out training pairs with more pieces on a side.", group="Data"
    )
    embeddings: Source | None = option(
        None, File(), "Compress this GloVe, word2vec or .npy matrix by itself, with no DATA.", group="Data"
    )

    spm: Source | None = option(None, File(), "A SentencePiece model to use instead of a new one.", group="Vocabulary")
    spm_type: str | None = option(
        None, Choice("bpe", "unigram", "char", "word"), "The kind of pieces. Default: bpe.", group="Vocabulary"
    )
    vocab_size: int | None = option(
        None, Integer(min=16), "The most pieces, for both languages. Default: by the data's size.", group="Vocabulary"
    )
    character_coverage: float | None = option(
        None,
        Number(min=0.98, max=1),
        "The share of characters that get a piece. Default: 1, or 0.9995 for Chinese and Japanese.",
        group="Vocabulary",
    )
    spm_sentences: int | None = option(
        None, Integer(min=101), "Learn pieces from this many sentences. Default: 2,000,000.", group="Vocabulary"
    )

    model: str | None = option(
        None, Model(), "A Marian, T5, NLLB, M2M-100 or mBART model: a hub id, a folder or run:NAME.", group="Model"
    )
    prefix: str | None = option(
        None, Text(), "Text put before each source, as T5 needs. Default: from the model.", group="Model"
    )
    src_lang: str | None = option(
        None,
        Text("CODE"),
        "A multilingual model's name for the source, such as eng_Latn. Default: from --src.",
        group="Model",
    )
    tgt_lang: str | None = option(None, Text("CODE"), "The same for the target. Default: from --tgt.", group="Model")
    size: str | None = option(
        None, Choice("tiny", "small", "base"), "The new model. Default: by the data and the device.", group="Model"
    )
    dropout: float | None = option(None, Number(min=0, max=0.9), "Default: by the model.", group="Model")
    batch_tokens: int | None = option(
        None,
        Integer(min=16),
        "Tokens per process in each forward pass, unless --batch-size is given. Default: by the data and the device.",
        group="Training",
        changeable=True,
    )
    max_time: float | None = redeclared(
        TorchOptions, "max_time", help="End the base model's training after this time. Recovery is sized to match."
    )
    warmup: float = redeclared(TorchOptions, "warmup", default=0.12)
    label_smoothing: float = option(0.1, Number(min=0, max=0.9), "Label smoothing.", group="Training")
    average: int = option(
        5, Integer(), "Average the weights of this many evaluations, where that lowers the loss.", group="Training"
    )
    num_beams: int = option(
        4, Integer(max=64), "Beams for the final scores and for predict.", group="Evaluation", aliases=("beams",)
    )

    compress: list[str] | None = option(
        None,
        Recipes("VARIANTS"),
        "distill:LAYERS, trim, codes:32x16, prune:0.8, int8, int4 or none, with + to combine. Default: a spread.",
        group="Compression",
    )
    recovery_steps: int | None = option(
        None,
        Integer(min=0),
        "A variant's training. Default: of the base's steps, 0.1 for codes or int4, 0.3 to prune, 1 to distill.",
        group="Compression",
    )
    recovery_lr: float | None = option(
        None, Number(above=0), "Its peak learning rate. Default: from --lr.", group="Compression", changeable=True
    )
    max_bleu_drop: float = option(
        1.0, Number(min=0), 'The most BLEU that the variant "smallest" may lose.', group="Compression"
    )

    default_beta2: ClassVar[float] = 0.98
    deepspeed: None = None  # Compression needs whole weights, and these models fit one device.
    quantize: None = None
    memory: None = None
    tokenizer: None = None
    trust_remote_code: bool = False

    @property
    def trains_base(self) -> bool:
        return not self.model or bool(self.epochs or self.max_steps or self.max_time or self.lora)

    def __post_init__(self) -> None:
        if self.embeddings:
            if self.data and self.data.paths != self.embeddings.paths:
                raise InputError("--embeddings compresses a matrix by itself. Leave out DATA, or --embeddings.")
            if unused := [
                name for name in ("eval", "test", "model", "src", "tgt", "limit", "metric") if getattr(self, name)
            ]:
                raise InputError(f"{flag_of(unused[0])} is for a translator, not for --embeddings. Leave it out.")
            if any(recipe.distill or recipe.trim or recipe.int4 for recipe in map(Recipe.parse, self.compress or ())):
                raise InputError("distill, trim and int4 are for a translator. A matrix takes codes, prune and int8.")
            object.__setattr__(self, "data", self.embeddings)
        if self.data is None:
            raise InputError("Say what to train on: a prefix such as corpus/train, a table, or sample:phrases.")
        super().__post_init__()
        for name in ("lora", "src_lang", "tgt_lang") if not self.model else ():
            if getattr(self, name):
                raise InputError(f"{flag_of(name)} is for a pretrained --model. Name one, or leave it out.")
        if self.src and self.src == self.tgt:
            raise InputError(f"--src and --tgt are both {self.src}. Name two different sides.")
        for given, unused in (("model", list(FROM_SCRATCH)), ("spm", list(FROM_SCRATCH[2:]))):
            if getattr(self, given) and (clash := [name for name in unused if getattr(self, name)]):
                raise InputError(f"{flag_of(given)} already settles {flag_of(clash[0])}. Keep one.")


class ModelSize(NamedTuple):
    layers: int
    """On each side."""
    width: int
    heads: int
    feed_forward: int
    pieces: int
    lr: float


SIZES = {
    "tiny": ModelSize(3, 128, 4, 512, 4000, 3e-3),
    "small": ModelSize(4, 256, 4, 1024, 16_000, 1.2e-3),
    "base": ModelSize(6, 512, 8, 2048, 32_000, 7e-4),
}


def require_fewer_layers(options: NmtOptions, decoder_layers: int) -> None:
    """Refuse a student that is not smaller, before the base is trained and not hours later."""
    for name in options.compress or ():
        if Recipe.parse(name).distill >= decoder_layers:
            raise InputError(f"--compress {name} needs fewer decoder layers than the base, which has {decoder_layers}.")

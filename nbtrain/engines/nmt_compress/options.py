from dataclasses import dataclass
from typing import ClassVar

from nbtrain.core.errors import InputError
from nbtrain.core.option_types import Choice, Integer, Number, Text
from nbtrain.core.options import flag_of, option, redeclared
from nbtrain.data.parallel import ParallelData, ParallelDataOrFraction
from nbtrain.data.sources import File, Source
from nbtrain.engines.nmt_compress.recipes import Recipe, Recipes
from nbtrain.training.options import Model
from nbtrain.training.torch_options import PretrainedOptions, TorchOptions

METRICS = ("bleu", "chrf", "loss")
FROM_SCRATCH = ("size", "spm", "spm_type", "vocab_size", "character_coverage", "spm_sentences")


@dataclass(frozen=True, kw_only=True)
class NmtOptions(PretrainedOptions):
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

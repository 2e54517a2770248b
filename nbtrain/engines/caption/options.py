"""The options of %caption, and what the folder of a tuned vision-language model says of itself."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from nbtrain.core.errors import InputError
from nbtrain.core.options import Choice, Columns, Integer, Number, Switch, Text, flag_of, option, redeclared
from nbtrain.data.sources import File, Folder, Source
from nbtrain.engines.caption.readers import CaptionData, CaptionDataOrFraction
from nbtrain.models.folders import read_notes, write_notes
from nbtrain.training.options import Model, RunReference
from nbtrain.training.torch_options import PretrainedOptions, TorchOptions

PRETRAINED = "pretrained"
"""The `decoder` of a run whose --model is a vision-language model."""
METRICS = ("cider", "bleu1", "bleu2", "bleu3", "bleu4", "rouge_l", "loss")
VOCABULARY = "vocabulary.json"
OF_PRETRAINED = ("prompt", "prompt_column", "quantize", "lora", "revision")
OF_OWN_DECODERS = ("encoder", "decoder", "embed_size", "hidden_size", "vocab", "vocab_threshold")
OF_OWN_TRAINING = ("dropout", "augment", "tune_encoder", "attention_penalty")


@dataclasses.dataclass(frozen=True)
class PretrainedSpec:
    prompt: str | None
    """None if each image has its own."""
    prompt_column: str | None
    num_beams: int
    max_new_tokens: int
    square: int | None
    """The side that images are squared to, for a processor that would give each shape another number of tokens."""

    @classmethod
    def load(cls, folder: Path) -> "PretrainedSpec | None":
        notes = read_notes(folder, "caption") or {}
        return cls(**notes) if notes.pop("decoder", None) == PRETRAINED else None

    def save(self, folder: Path) -> None:
        write_notes(folder, "caption", {"decoder": PRETRAINED, **dataclasses.asdict(self)})


def is_pretrained(model: str | None) -> bool:
    """Say whether --model is a vision-language model, and not a captioner with one of our own decoders."""
    if isinstance(model, RunReference):
        return model.options.get("decoder") == PRETRAINED
    return model is not None and (read_notes(Path(model), "caption") or {}).get("decoder", PRETRAINED) == PRETRAINED


class Decoder(Choice):
    def convert(self, value: Any) -> Any:
        if isinstance(value, str):
            return super().convert(value)
        if not isinstance(value, type) or not all(hasattr(value, name) for name in ("start", "step", "parameters")):
            raise ValueError("takes a torch.nn.Module class (not an instance) with the methods start and step.")
        return value

    def takes_variable(self, value: object) -> bool:
        return isinstance(value, type) or hasattr(value, "parameters")


class VocabularyFile(File):
    def convert(self, value: Any) -> Source:
        is_folder = isinstance(value, str | os.PathLike) and Path(value).is_dir()
        return super().convert(Path(value) / VOCABULARY if is_folder else value)


def _folder(help: str) -> Any:
    # The images' names and sizes identify a run, wherever they lie.
    return option(None, Folder(), help, group="Data", identifies=False)


@dataclass(frozen=True, kw_only=True)
class CaptionOptions(PretrainedOptions):
    model_files: ClassVar[tuple[str, ...]] = ("*config.json", "nbtrain.json")
    naming_options = ("image", "text")

    data: Source = redeclared(
        TorchOptions,
        "data",
        type=CaptionData(),
        help="COCO or Karpathy JSON, a Flickr token file or split list, a table, a folder, or sample:scenes.",
    )
    eval: Source | float | None = redeclared(TorchOptions, "eval", type=CaptionDataOrFraction())
    test: Source | None = redeclared(TorchOptions, "test", type=CaptionData(splits=("test",)))
    limit: int | None = redeclared(TorchOptions, "limit", help="Use a random sample of this many images.")
    images: str | None = _folder("Where the images are. Default: found near DATA.")
    eval_images: str | None = _folder("Where the images of --eval are.")
    test_images: str | None = _folder("Where the images of --test are.")
    image: str | None = option(None, Text("COLUMN"), "A table's column of images. Default: inferred.", group="Data")
    text: str | None = option(None, Text("COLUMN"), "A table's column of captions. Default: inferred.", group="Data")
    prompt: str | None = option(
        None, Text(), "What a pretrained --model is told with every image. Default: to describe it.", group="Data"
    )
    prompt_column: str | None = option(
        None,
        Columns("COLUMN[,COLUMN]"),
        "A table's column of prompts, or several to join. Default: inferred.",
        group="Data",
    )
    max_length: int | None = option(
        None,
        Integer(min=2),
        "Cut training captions to 50 words, or 256 tokens of a pretrained --model, or to this many.",
        group="Data",
    )

    vocab_threshold: int | None = option(
        None, Integer(), "Keep words that occur this often. Default: 5.", group="Vocabulary"
    )
    vocab: Source | None = option(
        None, VocabularyFile(), "An export, its vocabulary.json, or a word on each line.", group="Vocabulary"
    )

    model: str | None = option(
        None,
        Model(),
        "A vision-language model, an export or run:NAME. Default: SmolVLM, where there is time.",
        group="Model",
    )
    trust_remote_code: bool = option(False, Switch(), "Allow --model's own Python code to run.", group="Model")
    encoder: str | None = option(
        None, Model(), "A timm model's name, hub id or folder. Default: resnet50.", group="Model"
    )
    image_size: int | None = option(
        None, Integer(min=32, max=2048), "Pixels a side. Default: the model's own.", group="Model"
    )
    decoder: Any = option(
        None, Decoder("attention", "lstm"), "Or your own module class. Default: attention.", group="Model"
    )
    embed_size: int | None = option(None, Integer(), "The size of word vectors. Default: 256.", group="Model")
    hidden_size: int | None = option(None, Integer(), "The LSTM's size. Default: 512.", group="Model")
    dropout: float = option(0.5, Number(min=0, max=0.9), "In the built-in decoders.", group="Model")
    augment: bool = option(
        False, Switch(), "Crop and flip at random. The encoder then runs at every step.", group="Training"
    )
    tune_encoder: bool = option(False, Switch(), "Train the encoder too, at a tenth of the rate.", group="Training")
    attention_penalty: float = option(1.0, Number(min=0), "The weight of the doubly stochastic term.", group="Training")
    label_smoothing: float | None = redeclared(
        PretrainedOptions, "label_smoothing", help="Default: 0.1, or none for a pretrained --model."
    )
    num_beams: int = option(
        3, Integer(max=64), "Beams in evaluation and predict.", group="Evaluation", aliases=("beams",)
    )

    # Sharding would get in the way of a vision tower that runs apart, and the memory plan knows only text.
    deepspeed: None = None
    memory: None = None
    tokenizer: None = None

    def __post_init__(self) -> None:
        if self.data is None:
            raise InputError("Say what to train on: a captions file, a table, a folder, or sample:scenes.")
        super().__post_init__()
        if self.prompt is not None and self.prompt_column:
            raise InputError("--prompt is one text for all images, and --prompt-column gives each its own. Keep one.")
        settled = () if self.decoder == PRETRAINED else OF_OWN_DECODERS
        for given, unused in (("model", settled), ("vocab", ("vocab_threshold",))):
            if getattr(self, given) and (clash := [name for name in unused if getattr(self, name)]):
                raise InputError(f"{flag_of(given)} already settles {flag_of(clash[0])}. Keep one.")

"""The heads that read a photo. Until a step has changed the encoder, its vectors come from the cache."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from transformers import AutoModelForImageClassification, ViTImageProcessor

from nbtrain.core.errors import InputError
from nbtrain.core.files import digest
from nbtrain.data.findings import Findings
from nbtrain.data.image_copies import miniatures
from nbtrain.data.images import BadImage, Picture, load_ahead, load_all
from nbtrain.data.split import sample_positions
from nbtrain.engines.finetune.data import Prepared
from nbtrain.engines.finetune.heads.base import Examples
from nbtrain.engines.finetune.heads.whole_text import ClassifyHead, MultilabelHead, RegressHead, WholeTextHead
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.ridge import fit_ridge, standardised
from nbtrain.engines.finetune.tasks.photos import OfPhotos
from nbtrain.export.formats.pretrained import Loaded
from nbtrain.models.image_features import FeatureCache
from nbtrain.models.loading import NO_VECTORS, OnnxModel
from nbtrain.training.context import Context
from nbtrain.training.fast_paths.kernels import quicker_inference
from nbtrain.training.layout import Batch, Layout
from nbtrain.training.linear_head import fit_linear_head
from nbtrain.training.objective import on_device
from nbtrain.training.tokens import Tokens

_LOADED_SIDE, _LEAST_CROP = 224, 0.8
_CPU_BATCH, _GPU_BATCH = 4, 64
_FITTED_CELLS, _COMPARED_ROWS = 4_000_000, 5000
_TUNING_LR = 1e-5


class PhotoHead(WholeTextHead):
    """Its `tokenizer` is an image processor."""

    task: OfPhotos
    auto_class = AutoModelForImageClassification
    length_option = None
    _cache: FeatureCache | None = None

    @property
    def fast_paths(self) -> tuple[str, ...]:
        return ("layers",)

    def training_examples(
        self, split: Prepared | None, is_held: bool, options: FinetuneOptions, context: Context, findings: Findings
    ) -> tuple[Examples, Examples]:
        assert split
        self.tokenizer = _without_cropping(self.tokenizer) or self.tokenizer
        held = split.eval if is_held else self.watched_rows(split.train, options.seed)
        return self.examples(split.train), self.examples(held)

    def tokens_of(self, texts: pd.DataFrame, context: Context | None) -> Tokens:
        return Tokens({}, {"length": np.ones(len(texts), dtype=np.int32)})

    def output_layer(self, model: Any) -> tuple[str, Any]:
        """A timm model keeps its head inside its body."""
        return [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)][-1]

    def default_lr(self, config: Any, options: FinetuneOptions) -> float:
        """A pretrained image encoder loses what it knew at the rates that suit text."""
        return super().default_lr(config, options) if options.lora or options.from_scratch else _TUNING_LR

    def fit_output_layer(self, train: Examples, context: Context) -> bool:
        layer = self.output_layer(self.model)[1]
        rows = np.random.default_rng(0).permutation(len(train.frame))[: _FITTED_CELLS // layer.out_features]
        self.model.eval()
        self._cache = FeatureCache(context.cache, _FrozenVectors(self))
        with context.preparing():
            places, problems = self._cache.fill(self._pictures(train, rows), context)
            if problems:
                self.inputs(train, rows[list(problems)])  # This names the file.
            vectors = torch.from_numpy(self._cache.array()[places, 0]).to(layer.weight)
            context.report.progress("Fitting a linear head")
            fit_linear_head(layer, vectors, self.probe_losses(train, rows, vectors.device))
        return True

    def pixels(self, image: Image.Image) -> torch.Tensor:
        return self.tokenizer(images=image, return_tensors="pt")["pixel_values"]

    def inputs(self, examples: Examples, rows: np.ndarray) -> Batch:
        return {"pixel_values": torch.cat(load_all(self._pictures(examples, rows), _LOADED_SIDE, self.pixels))}

    def training_batch(
        self, examples: Examples, rows: np.ndarray, salt: Sequence[int], layout: Layout, longest: int
    ) -> tuple[Batch, float]:
        """Crop a little at random. Mirroring is left out, since a label may depend on left and right."""
        self._cache = None
        images = load_all(self._pictures(examples, rows), _LOADED_SIDE, lambda image: image)
        crops = (_cropped(image, np.random.default_rng([*salt, row])) for row, image in zip(rows, images, strict=True))
        batch, weight = self.labels_of(examples, rows)
        return batch | {"pixel_values": torch.cat(list(map(self.pixels, crops)))}, weight

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.loss_of(model(pixel_values=batch["pixel_values"]).logits.float(), batch, doubts=model.training)

    def inference_batches(self, examples: Examples) -> list[np.ndarray]:
        size = _GPU_BATCH if self._cache or self.model.device.type != "cpu" else _CPU_BATCH
        return np.split(np.arange(len(examples.frame)), range(size, len(examples.frame), size))

    def logits_of(self, examples: Examples, rows: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        if not self._cache:
            logits, vectors = self.run(self.inputs(examples, rows)["pixel_values"])
            return logits, vectors.float().cpu().numpy()
        found = [one for batch in self._cache.encoded(self._pictures(examples, rows)) for one in batch]
        if any(isinstance(one, BadImage) for one in found):
            self.inputs(examples, rows)  # This names the file.
        layer = self.output_layer(self.model)[1]
        vectors = torch.cat(found).to(layer.weight)
        return layer(vectors), vectors.cpu().numpy()

    @torch.no_grad()
    @quicker_inference()
    def run(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the logits, and the vectors that the output layer made them of."""
        inputs = on_device({"pixel_values": pixels}, self.model.device)
        if isinstance(self.model, OnnxModel):
            return self.model(**inputs).logits, torch.zeros(len(pixels), 1)
        vectors: list[torch.Tensor] = []
        with self.output_layer(self.model)[1].register_forward_pre_hook(lambda _, given: vectors.append(given[0])):
            return self.model(**inputs).logits, vectors[0]

    def embed(self, frame: pd.DataFrame) -> np.ndarray:
        if isinstance(self.model, OnnxModel):
            raise InputError(NO_VECTORS)
        examples = self.examples(frame, labelled=False)
        return np.stack(self.run_alone(examples, lambda _, rows: list(self.logits_of(examples, rows)[1])))

    def tally_of(self, frame: pd.DataFrame) -> Any:
        if not self.task.label:
            raise InputError("This image model has no classes. Its embed gives vectors, and %finetune trains it.")
        return super().tally_of(frame)

    def simple_scores(self, train: Examples, held: Examples) -> dict[str, np.ndarray]:
        """A model that cannot beat this has learned no more than colour and outline."""
        rows = sample_positions(len(train.frame), _COMPARED_ROWS, 0)
        pictures = [*self._pictures(train, rows), *held.frame[self.task.text[0]]]
        pixels = standardised(np.array(miniatures(pictures), dtype=np.float32).reshape(len(pictures), -1))
        ridge = fit_ridge(pixels[: len(rows)], self.target_matrix(train.targets[rows]))
        return {"a linear model on 12 x 12 pixels gives": ridge.scores(pixels[len(rows) :])}

    def attention(self, examples: Examples, outputs: list[Any]) -> list[Any]:
        return []

    def attention_of(self, frame: pd.DataFrame, result: pd.Series, most: int) -> Any:
        return None

    def to_export(self) -> Loaded:
        example = self.pixels(Image.new("RGB", (_LOADED_SIDE, _LOADED_SIDE))).repeat(3, 1, 1, 1)
        return dataclasses.replace(super().to_export(), onnx_inputs={"pixel_values": example})

    def require_exportable(self, format: str, dtype: torch.dtype) -> None:
        super().require_exportable(format, dtype)
        if format == "onnx" and not isinstance(self.tokenizer, ViTImageProcessor):
            raise InputError('This model\'s image processor runs only in transformers. Use format="transformers".')

    def _pictures(self, examples: Examples, rows: np.ndarray) -> list[Picture]:
        return examples.frame[self.task.text[0]].iloc[rows].tolist()


@dataclasses.dataclass
class _FrozenVectors:
    head: PhotoHead

    @property
    def shape(self) -> tuple[int, int]:
        return 1, self.head.output_layer(self.head.model)[1].in_features

    def key(self) -> str:
        hasher, output = hashlib.sha256(), self.head.output_layer(self.head.model)[0]
        for name, weight in self.head.model.state_dict().items():
            if not name.startswith(output):
                hasher.update(weight.float().cpu().contiguous().numpy().tobytes())
        return digest([hasher.hexdigest(), self.head.tokenizer.to_json_string()])

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        size = _CPU_BATCH if self.head.model.device.type == "cpu" else _GPU_BATCH
        for loaded in load_ahead(pictures, size, _LOADED_SIDE, self.head.pixels):
            good = [pixels for pixels in loaded if not isinstance(pixels, BadImage)]
            vectors = iter(self.head.run(torch.cat(good))[1].clamp(-6e4, 6e4).half().cpu() if good else ())
            yield [pixels if isinstance(pixels, BadImage) else next(vectors)[None] for pixels in loaded]


def _without_cropping(processor: Any) -> Any:
    """Return a processor that scales colours as this one does, and shows the model the whole photo.

    None if this one does more than scale them.
    """

    def pixels(one: Any, colour: Any) -> torch.Tensor:
        return one(images=Image.new("RGB", (300, 200), colour), return_tensors="pt")["pixel_values"][0]

    black, white = (pixels(processor, colour).double().mean((1, 2)) for colour in ("black", "white"))
    deviation, (_, height, width) = 1 / (white - black), pixels(processor, "black").shape
    rounded = partial(np.round, decimals=5)
    plain = ViTImageProcessor(
        size={"height": height, "width": width},
        resample=Image.Resampling.BICUBIC,
        image_mean=rounded((-black * deviation).numpy()).tolist(),
        image_std=rounded(deviation.numpy()).tolist(),
    )
    return plain if torch.allclose(pixels(plain, "orange"), pixels(processor, "orange"), atol=0.01) else None


def _cropped(image: Image.Image, random: np.random.Generator) -> Image.Image:
    kept = random.uniform(_LEAST_CROP, 1, 2) * image.size
    start = random.uniform(0, 1, 2) * (image.size - kept)
    return image.crop((*np.floor(start), *np.ceil(start + kept)))


class ClassifyOfPhotos(PhotoHead, ClassifyHead):
    task: Any


class MultilabelOfPhotos(PhotoHead, MultilabelHead):
    task: Any


class RegressOfPhotos(PhotoHead, RegressHead):
    task: Any

"""A pretrained vision-language model as a captioner."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from nbtrain.data.images import BadImage, Picture, data_uri
from nbtrain.engines.caption.lstm.captioner import caption_decoding
from nbtrain.engines.caption.options import PretrainedSpec
from nbtrain.engines.caption.vlm.processor import FrozenVision, Prompter, load_processor, unsupported
from nbtrain.models.attention import attention_example, eager_attention
from nbtrain.models.generation import SAMPLING, Decoding, generate
from nbtrain.models.loading import Use, load_model
from nbtrain.models.lora import without_wrapper
from nbtrain.models.saving import save_model, standalone
from nbtrain.models.tokenizers import load_config
from nbtrain.training.layout import AS_THEY_COME, IGNORED, Batch, at_actions, lay_out
from nbtrain.training.losses import TokenScorer
from nbtrain.training.objective import on_device
from nbtrain.training.tokens import padded

AUTO_CLASS = transformers.AutoModelForImageTextToText
_SHARED_ROW = 256


class PretrainedCaptioner:
    image_side = 448
    """Enough for what is shown."""

    def __init__(self, model: Any, prompter: Prompter, spec: PretrainedSpec) -> None:
        self.model, self.prompter, self.spec = model, prompter, spec
        self.inner = without_wrapper(model)
        if self.inner.config.is_encoder_decoder:
            raise unsupported(self.inner, "it is an encoder-decoder")
        self.vision = FrozenVision(self.inner, prompter)
        self.shares_images = False
        """Whether an image's captions may follow one copy of it."""
        self._scorer: TokenScorer | None = None
        self._image_positions = 0
        """Those that the model puts before the text by itself, as GIT does."""

    @classmethod
    def load(
        cls, name: str, device: Any, trusted: bool, prompted_as: str | None = None, quantize: str | None = None
    ) -> "PretrainedCaptioner":
        """`prompted_as` is a trained folder whose processor and prompt to use with other weights."""
        spec = PretrainedSpec.load(Path(prompted_as or name))
        assert spec
        use = dataclasses.replace(Use.predicting(device), quantize=quantize)
        model = load_model(AUTO_CLASS, name, load_config(name, trusted), trusted, use)
        return cls(model.eval(), Prompter(load_processor(prompted_as or name, trusted), spec.square), spec)

    def save(self, folder: Path, weights: dict[str, Any] | None = None) -> None:
        save_model(self.model, self.prompter.processor, folder, weights)
        self.spec.save(folder)

    def native(self) -> Any:
        return standalone(self.inner)

    @property
    def width(self) -> int:
        return self.vision.shape[1]

    @property
    def prompt(self) -> str | None:
        return self.spec.prompt

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        return self.vision.encoded(pictures)

    def crops(self, image: Image.Image) -> bool:
        return self.prompter.seen(image).size != image.size

    def decoding(self, **given: Any) -> Decoding:
        return caption_decoding(given, self.spec.num_beams, self.spec.max_new_tokens)

    def batch(
        self, features: torch.Tensor, images: Sequence[int], prompts: Sequence[str], captions: Sequence[list[int]]
    ) -> Batch:
        """Return a caption for each of `images`, which are rows of `features`."""
        token, pad = self.vision.token, self.prompter.tokenizer.pad_token_id or 0
        # Each image gets a placeholder of its own, so that only its own captions share it.
        heads = [
            [-1 - image if one == token else one for one in self.prompter.prompt_ids(prompt)]
            for image, prompt in zip(images, prompts, strict=True)
        ]
        longest = max(len(head) + len(caption) for head, caption in zip(heads, captions, strict=True))
        batch = lay_out(heads, captions, pad, max(2 * longest, _SHARED_ROW) if self.shares_images else 0)
        ids, order = batch["input_ids"], torch.tensor(images)
        if token is not None:
            order = -1 - ids[ids < 0][:: heads[0].count(-1 - images[0])]
            batch["input_ids"] = ids.masked_fill(ids < 0, token)
        for name in self.prompter.prompt_inputs(prompts[0]).keys() - {"input_ids"}:
            values = [self.prompter.prompt_inputs(prompt)[name] for prompt in prompts]
            batch[name] = torch.from_numpy(padded(values, 0, width=ids.shape[1]))
        if before := self._image_positions:
            batch["actions"] += (batch["actions"] // ids.shape[1] + 1) * before
            batch["labels"] = torch.nn.functional.pad(batch["labels"], (before, 0), value=IGNORED)
        return AS_THEY_COME.with_places(batch) | {"features": features[order]}

    def summed_loss(self, model: Any, batch: Batch, smoothing: float) -> torch.Tensor:
        assert self._scorer
        with self.inputs(batch) as inputs:
            return self._scorer.summed_loss(model, inputs, batch["labels"], smoothing, batch["places"])

    @torch.no_grad()
    def log_probabilities(
        self, features: torch.Tensor, images: Sequence[int], prompts: Sequence[str], captions: Sequence[list[int]]
    ) -> torch.Tensor:
        """Return a tensor of captions x tokens, with 0 after a caption's end."""
        scorer = self.find_scorer(features[:1])
        batch = on_device(self.batch(features, images, prompts, captions), self.inner.device)
        with self.inputs(batch) as inputs:
            scores = scorer.log_probabilities(self.inner, inputs, batch["labels"], places=batch["places"])[0]
        return at_actions(scores, batch).cpu()

    @contextmanager
    def inputs(self, batch: Batch) -> Iterator[dict[str, Any]]:
        names = {"attention_mask", "position_ids", *self.prompter.prompt_inputs("")} & batch.keys()
        with self.vision.replaced(batch["features"]) as images:
            yield {name: batch[name] for name in names} | images

    @torch.no_grad()
    def find_scorer(self, features: torch.Tensor) -> TokenScorer:
        """Find the scorer once, with any image's features."""
        if self._scorer is None:
            batch = on_device(self.batch(features, [0], [""], [[self.prompter.end]]), self.inner.device)
            with self.inputs(batch) as inputs:
                self._image_positions = self.inner(**inputs).logits.shape[1] - batch["input_ids"].shape[1]
                self._scorer = TokenScorer(self.inner, inputs)
        return self._scorer

    def write(self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding) -> list[str]:
        return [self.prompter.decode(ids) for ids in self._generate(features, prompts, decoding)]

    def write_scored(
        self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding
    ) -> list[tuple[str, float]]:
        """Return the captions with the mean log-probability of each caption's tokens."""
        written = self._generate(features, prompts, decoding)
        sums = self.log_probabilities(features, range(len(written)), prompts, written).sum(1).tolist()
        return [(self.prompter.decode(ids), total / len(ids)) for ids, total in zip(written, sums, strict=True)]

    def generation_settings(self, decoding: Decoding) -> dict[str, Any]:
        """Return only the settings that are in use, since transformers warns of any other."""
        settings = dict(decoding.settings)
        if settings["do_sample"]:
            settings["num_beams"] = 1
        unused = [] if settings["do_sample"] else list(SAMPLING)
        if settings["num_beams"] == 1:
            unused.append("length_penalty")
        ends = {} if self.is_blip else {"eos_token_id": self.prompter.end}
        return {name: value for name, value in settings.items() if name not in unused} | ends

    @property
    def is_blip(self) -> bool:
        """Its `generate` drops a prompt's last token, and chooses the end mark itself."""
        return bool(self.inner.config.model_type == "blip")

    @torch.no_grad()
    def _generate(self, features: torch.Tensor, prompts: Sequence[str], decoding: Decoding) -> list[list[int]]:
        """Prompts of one length go together, since GIT and BLIP count positions from the padding."""
        lengths, end = np.array([len(self.prompter.prompt_ids(prompt)) for prompt in prompts]), self.prompter.end
        written: dict[int, list[int]] = {}
        for length in np.unique(lengths):
            rows = np.flatnonzero(lengths == length).tolist()
            each = [self.prompter.prompt_inputs(prompts[row]) for row in rows]
            inputs = {
                name: torch.tensor([one[name] + [end] * self.is_blip for one in each], device=self.inner.device)
                for name in each[0]
            }
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            settings = Decoding(self.generation_settings(decoding))
            with self.vision.replaced(features[rows]) as images:
                decoded = generate(self.inner, inputs | images, settings, start=length, end_ids=[end])
            written.update(zip(rows, decoded, strict=True))
        return [written[row] for row in range(len(prompts))]

    @torch.no_grad()
    def looks(
        self, features: torch.Tensor, prompt: str, caption: str, image: Image.Image, title: str
    ) -> dict[str, Any] | None:
        """Return where each word looked more than the caption's other words did, over all heads of the middle layers.

        A few patches draw most of the attention whatever the word, so what all words share is taken off.
        """
        self.find_scorer(features[None])
        ids = self.prompter.caption_ids(caption)
        batch, outputs = on_device(self.batch(features[None], [0], [prompt], [ids]), self.inner.device), []
        decoder = getattr(self.inner, "text_decoder", self.inner)
        hook = decoder.register_forward_hook(lambda _, __, output: outputs.append(output))
        with hook, eager_attention(self.inner), self.inputs(batch) as inputs:
            self.inner(**inputs, output_attentions=True)
        layers = outputs[0].get("cross_attentions") or outputs[0].get("attentions")
        if not layers or len(ids) < 2:
            return None
        middle = torch.cat(layers[len(layers) // 4 : len(layers) - len(layers) // 4]).float().mean((0, 1))
        weights = middle[batch["actions"][0, :-1]]
        if self.vision.token is not None:
            weights = weights[:, batch["input_ids"][0] == self.vision.token]
        elif self._image_positions:
            weights = weights[:, : self._image_positions]
        side = math.isqrt(weights.shape[1])
        words, weights = self._by_word(ids[:-1], torch.nn.functional.normalize(weights[:, -side * side :], p=1))
        if len(words) > 1:
            weights = torch.nn.functional.normalize(weights - weights.amin(0), p=1)
        shown = data_uri(self.prompter.seen(image), 256)
        return attention_example(title, words, None, weights[None, None].cpu().numpy(), image=shown, grid=[side, side])

    def _by_word(self, ids: list[int], weights: torch.Tensor) -> tuple[list[str], torch.Tensor]:
        words: list[str] = []
        starts, before = [], ""
        for count in range(1, len(ids) + 1):
            text = self.prompter.decode(ids[:count]).rstrip("\ufffd")
            piece, before = text[len(before) :], text
            if piece and (not words or piece[0].isspace() or not piece.isascii()):
                words.append("")
                starts.append(count - 1)
            words[-1:] = [word + piece.strip() for word in words[-1:]]
        return words, torch.stack([part.mean(0) for part in weights.tensor_split(starts[1:])])

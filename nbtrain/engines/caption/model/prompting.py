"""A vision-language model's processor: images as its tensors, and prompts and captions as its tokens."""

import copy
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from nbtrain.core.errors import InputError
from nbtrain.models.tokenizers import explained, holding

CHAT_PROMPT = "Describe this image in one short sentence."
_MARK = "\u2063caption\u2063"
_SQUARE_SIDE = 448


def load_processor(name: str, trust_remote_code: bool) -> Any:
    name, revision = holding(name, "*processor_config.json")
    with explained(name):
        processor = transformers.AutoProcessor.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    if not hasattr(processor, "image_processor"):
        raise InputError(f"{name} has no image processor. Save the model's processor into its folder too.")
    return processor


def fix_image_size(processor: Any, config: Any, side: int | None) -> int | None:
    """Make every image one tile of the same number of tokens. Returns a side that images must first be squared to."""
    images = processor.image_processor
    if hasattr(images, "do_image_splitting") and hasattr(config, "scale_factor"):  # SmolVLM and Idefics3.
        unit, side = (
            config.vision_config.patch_size * config.scale_factor,
            side or images.max_image_size["longest_edge"],
        )
        if side % unit:
            raise InputError(
                f"--image-size must be a multiple of {unit} for this model, as in {side // unit * unit or unit}."
            )
        images.do_image_splitting, processor.image_seq_len = False, (side // unit) ** 2
        images.size, images.max_image_size = {"longest_edge": side}, {"longest_edge": side}
        return None
    shapes = {
        images(Image.new("RGB", size), return_tensors="pt")["pixel_values"].shape for size in ((300, 900), (640, 640))
    }
    if len(shapes) == 1 and side:
        raise InputError(f"A {config.model_type} model sees images of one size only. Leave --image-size out.")
    return None if len(shapes) == 1 else side or _SQUARE_SIDE


class Prompter:
    def __init__(self, processor: Any, square: int | None) -> None:
        self.processor, self.tokenizer, self.square = processor, processor.tokenizer, square
        self.is_chat = bool(getattr(processor, "chat_template", None))
        self.probe = Image.radial_gradient("L").convert("RGB")
        # A prompt's tokens depend on the image's shape alone, so its pixels need not be worked out each time.
        self._for_text = copy.deepcopy(processor)
        self._for_text.image_processor.preprocess = _remembering_first(self._for_text.image_processor.preprocess)
        self.prompt_inputs = cache(self._prompt_inputs)
        # Some of what an image processor gives is only for its processor, such as Gemma 3's number of crops.
        for_model = self._processed("")
        self.blank = {name: one for name, one in self.image_inputs([self.probe]).items() if name in for_model}
        """One image's tensors, which give a model the shapes that it needs beside ready features."""

    def image_inputs(self, images: Sequence[Image.Image]) -> dict[str, torch.Tensor]:
        each = [self.processor.image_processor([self._squared(image)], return_tensors="pt") for image in images]
        return {name: torch.cat([one[name] for one in each]) for name in each[0] if torch.is_tensor(each[0][name])}

    def seen(self, image: Image.Image) -> Image.Image:
        """The part of an image that the model gets."""
        is_cropped = getattr(self.processor.image_processor, "do_center_crop", False) and not self.square
        return ImageOps.fit(image, (min(image.size),) * 2) if is_cropped else image

    def text(self, prompt: str, reply: str | None = None) -> str:
        if not self.is_chat:
            return prompt
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        messages: list[dict[str, Any]] = [{"role": "user", "content": content}]
        messages += [] if reply is None else [{"role": "assistant", "content": [{"type": "text", "text": reply}]}]
        return str(self.processor.apply_chat_template(messages, add_generation_prompt=reply is None))

    def prompt_ids(self, prompt: str) -> list[int]:
        return self.prompt_inputs(prompt)["input_ids"]

    def caption_ids(self, caption: str, most: int | None = None) -> list[int]:
        """Through the end mark, unless it is cut. Text that spells a special token stays text."""
        ids = self.tokenizer(self._around_reply[0] + caption, add_special_tokens=False, split_special_tokens=True)
        return [*ids["input_ids"], self.end][:most]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True)).strip()

    @cached_property
    def end(self) -> int:
        after = self.tokenizer(self._around_reply[1], add_special_tokens=False)["input_ids"]
        marks = [token for token in after if token in self.tokenizer.added_tokens_decoder]
        return next(
            one for one in (*marks, self.tokenizer.sep_token_id, self.tokenizer.eos_token_id) if one is not None
        )

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        if not self.is_chat:
            return "", ""
        before, _, after = self.text("?", _MARK).removeprefix(self.text("?")).partition(_MARK)
        return before if before.isspace() else "", after

    def _prompt_inputs(self, prompt: str) -> dict[str, list[int]]:
        """The ids, with any other values that the model takes for each token."""
        inputs = self._processed(prompt)
        ids = inputs["input_ids"][0].tolist()
        count = len(ids) - (ids[-1] == self.tokenizer.sep_token_id)  # BERT's tokenizer closes what is to go on.
        unused = {*self.blank, "attention_mask", *["token_type_ids"] * (count < len(ids))}
        return {
            name: values[0, :count].tolist()
            for name, values in inputs.items()
            if name not in unused and values.shape == (1, len(ids))
        }

    def _processed(self, prompt: str) -> Any:
        if mark := getattr(self.processor, "image_token", None):
            prompt = prompt.replace(str(mark), "").strip()
        text = self.text(prompt)
        has_start = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        return self._for_text(
            images=[self._squared(self.probe)], text=[text], add_special_tokens=not has_start, return_tensors="pt"
        )

    def _squared(self, image: Image.Image) -> Image.Image:
        return image.resize((self.square, self.square)) if self.square else image


def _remembering_first(preprocess: Any) -> Any:
    results: list[Any] = []

    def again(*arguments: Any, **keywords: Any) -> Any:
        if not results:
            results.append(preprocess(*arguments, **keywords))
        return transformers.BatchFeature(dict(results[0]))

    return again

"""A vision-language model's processor and frozen vision tower, which turn images and texts into its inputs."""

import copy
import hashlib
import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps

from nbtrain.core.errors import InputError
from nbtrain.data.images import BadImage, Picture, load_ahead
from nbtrain.models.arithmetic import may_use_16_bits
from nbtrain.models.frozen import widened
from nbtrain.models.tokenizers import explained, holding
from nbtrain.training.ranks import has_bf16

CHAT_PROMPT = "Describe this image in one short sentence."
_MARK = "\u2063caption\u2063"
_SQUARE_SIDE = 448
_TOWERS = ("vision_model", "image_encoder")
_LEAST_SIDE = 512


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
        """Return the part of an image that the model gets."""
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
        """Return a caption's ids through the end mark, unless it is cut.

        Text that spells a special token stays text.
        """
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
        """Return the ids, with any other values that the model takes for each token."""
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


class FrozenVision:
    """Where a model puts images among its tokens, the features are those after its connector, which are few.

    In BLIP and GIT they are the tower's own.
    """

    def __init__(self, model: Any, prompter: Prompter) -> None:
        self._model, self._prompter, body = model, prompter, model.base_model
        self.token: int | None = getattr(model.config, "image_token_id", None)
        towers = [getattr(body, name) for name in _TOWERS if hasattr(body, name)]
        self._fields: tuple[str, ...]
        if self.token is not None and hasattr(body, "get_image_features"):
            self._owner, self._method = body, "get_image_features"
            self._fields = "pooler_output", "deepstack_features"
        elif towers and self.token is None:
            self._owner, self._method, self._fields = towers[0], "forward", ("last_hidden_state",)
        else:
            raise unsupported(model, "its vision tower was not found")
        self._example: Any = None

    def features(self, images: Sequence[Image.Image]) -> torch.Tensor:
        """Return images x places x width, as the cache holds them, so that prediction sees what training saw."""
        if self._example is None:
            self._example = self._run(images[:1])
            first = self._flat(self._example, 1)
            return torch.cat([first, self.features(images[1:])]) if images[1:] else first
        return self._flat(self._run(images), len(images))

    def encoded(self, pictures: Sequence[Picture]) -> Iterator[list[torch.Tensor | BadImage]]:
        for loaded in load_ahead(pictures, 2 if self._model.device.type == "cpu" else 32, _LEAST_SIDE):
            good = [image for image in loaded if not isinstance(image, BadImage)]
            rows = iter(self.features(good) if good else ())
            yield [image if isinstance(image, BadImage) else next(rows) for image in loaded]

    @contextmanager
    def replaced(self, features: torch.Tensor) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the image inputs with which the model takes these features for its own."""
        blank, device = self._prompter.blank, self._model.device

        def ready(pixel_values: torch.Tensor, *_: Any, **__: Any) -> Any:
            beams = len(pixel_values) // len(blank["pixel_values"]) // len(features)
            return self._as_output(features.to(device).float().repeat_interleave(beams, 0))

        setattr(self._owner, self._method, ready)
        try:
            yield {
                name: values.to(device).expand(len(features), *values.shape).flatten(0, 1)
                for name, values in blank.items()
            }
        finally:
            delattr(self._owner, self._method)

    @cached_property
    def probed(self) -> tuple[torch.Tensor, list[torch.nn.Module]]:
        """Return the features of the prompter's probe, and the modules that made them."""
        ran: dict[torch.nn.Module, None] = {}
        with ExitStack() as hooks:
            for module in self._model.modules():
                hooks.callback(module.register_forward_pre_hook(lambda one, _: ran.setdefault(one)).remove)
            features = self.features([self._prompter.probe])
        return features, list(dict.fromkeys(part for module in ran for part in module.modules()))

    @property
    def shape(self) -> tuple[int, int]:
        _, places, width = self.probed[0].shape
        return places, width

    def key(self) -> str:
        """Identify the features that this encoder gives."""
        settings = [
            self._prompter.processor.image_processor.to_dict(),
            self._prompter.square,
            self._model.base.quantize,
        ]
        hasher = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for module in self.probed[1]:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                hasher.update(tensor.data.flatten()[:: tensor.numel() // 4096 + 1].float().cpu().numpy().tobytes())
        return hasher.hexdigest()[:20]

    @torch.no_grad()
    def _run(self, images: Sequence[Image.Image]) -> Any:
        run, device = getattr(self._owner, self._method), self._model.device
        inputs = self._prompter.image_inputs(images)
        known = {name: one.to(device) for name, one in inputs.items() if name in inspect.signature(run).parameters}
        in_bf16 = has_bf16(device) and may_use_16_bits()
        with torch.autocast(device.type, torch.bfloat16, enabled=in_bf16), widened(self._owner):
            return run(**known, return_dict=True)

    def _parts(self, output: Any) -> list[Any]:
        """Each is one tensor for all the images, or a tensor for each. Qwen3-VL has further ones for deeper layers."""
        return [output[self._fields[0]], *(part for name in self._fields[1:] for part in output.get(name) or ())]

    def _flat(self, output: Any, images: int) -> torch.Tensor:
        joined = [part if torch.is_tensor(part) else torch.cat(list(part)) for part in self._parts(output)]
        rows = torch.cat([part.reshape(images, -1, part.shape[-1]) for part in joined], 1)
        return rows.float().clamp(-6e4, 6e4).half().cpu()

    def _as_output(self, features: torch.Tensor) -> Any:
        examples = self._parts(self._example)
        parts = [
            part.reshape(-1, *example.shape[1:])
            if torch.is_tensor(example)
            else [row.view_as(example[0]) for row in part]
            for part, example in zip(features.chunk(len(examples), 1), examples, strict=True)
        ]
        deeper = {self._fields[1]: parts[1:]} if parts[1:] else {}
        return type(self._example)(**{"last_hidden_state": features, self._fields[0]: parts[0]} | deeper)


def unsupported(model: Any, why: str) -> InputError:
    return InputError(
        f"%caption cannot train this {model.config.model_type} model, since {why}. It is tested with SmolVLM, LLaVA, "
        "Qwen3-VL, Gemma 3, BLIP and GIT. Give one of those, such as HuggingFaceTB/SmolVLM-256M-Instruct."
    )

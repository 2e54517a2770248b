"""A vision-language model's frozen eyes: they run once for an image, and later passes are handed the result."""

import hashlib
import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from nbtrain.core.errors import InputError
from nbtrain.data.images import BadImage, Picture, load_ahead
from nbtrain.engines.caption.model.prompting import Prompter
from nbtrain.models.arithmetic import may_use_16_bits
from nbtrain.models.frozen import widened
from nbtrain.training.ranks import has_bf16

_TOWERS = ("vision_model", "image_encoder")
_LEAST_SIDE = 512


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
        """Images x places x width, as the cache holds them, so that prediction sees what training saw."""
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
        """Yields the image inputs with which the model takes these features for its own."""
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
        """The features of the prompter's probe, and the modules that made them."""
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
        """Identifies the features that it gives."""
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

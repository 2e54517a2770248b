"""How a captioner is handed over. One with our own decoders has nbtrain's own format."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.files import read_json
from nbtrain.data.image_files import relocated
from nbtrain.data.sources import Source
from nbtrain.engines.caption.options import PRETRAINED, PretrainedSpec
from nbtrain.export.exporter import (
    GENERATED_ROWS,
    Call,
    Chunk,
    Exporter,
    Menu,
    PretrainedExporter,
    Trial,
    as_source,
    menu_of,
    sampled,
)
from nbtrain.export.usage import Usage, code_of, loading_blanks, packages_of, through_nbtrain
from nbtrain.models.folders import SOURCE

_CHUNK_IMAGES = 256


class CaptionExporter(PretrainedExporter):
    formats, kind = ("transformers", "adapter"), "A vision-language model"

    @property
    def spec(self) -> PretrainedSpec | None:
        return PretrainedSpec.load(Path(self.model))

    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        return menu_of(CaptionExporter.formats, options) if options.get("decoder") == PRETRAINED else {"nbtrain": {}}

    def choose(self, format: str | None = None, dtype: Any = None, quantization: str | None = None) -> dict[str, Any]:
        if self.spec:
            return super().choose(format, dtype, quantization)
        if format not in (None, "nbtrain") or dtype or quantization:
            raise InputError(
                "A captioner that did not start from a pretrained --model has only nbtrain's own format. "
                "Leave format, dtype and quantization out."
            )
        return {"format": "nbtrain"}

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        return super().write(call, folder, choice) if self.spec else Exporter.write(self, call, folder, {})

    def read(self, source: Source) -> pd.DataFrame:
        raise InputError("A captioner's export is checked on its run's evaluation images. Leave check_data out.")

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        rows = relocated(sampled(rows, most or GENERATED_ROWS), self.settings)
        photos = [io.BytesIO(image) if isinstance(image, bytes) else image for image in rows["image"]]
        return Trial(list(zip(photos, rows["prompt"], strict=True)) if "prompt" in rows else photos, rows)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        pairs = [one if isinstance(one, tuple) else (one, None) for one in inputs]
        images = pd.Series(
            [photo.getvalue() if isinstance(photo, io.BytesIO) else photo for photo, _ in pairs], dtype=object
        )
        prompts = None if pairs[0][1] is None else [prompt for _, prompt in pairs]
        return list(call("predict", as_source(images.to_frame("image")), prompts)["prediction"])

    def metrics(self, call: Call, rows: pd.DataFrame) -> dict[str, Any]:
        return dict(call("evaluation", as_source(rows)).metrics)

    def usage(self, export: Path, format: str) -> Usage:
        if self.spec:
            return pretrained_usage(export, format, self.spec, self.is_trusted)
        has_own_code = any(export.glob("*.pickle"))
        notes = "Its decoder is its author's own class, so `open_model` needs `trust_remote_code=True`."
        return through_nbtrain("photo.jpg", "image-to-text", notes if has_own_code else "")

    def chunks(self, source: Source) -> Iterator[Chunk]:
        """The source names the images, which are read as they are needed."""
        assert source.frame is not None
        for start in range(0, len(source.frame), _CHUNK_IMAGES):
            chunk = source.frame.iloc[start : start + _CHUNK_IMAGES]
            yield chunk, Source(source.name, frame=chunk)


def pretrained_usage(export: Path, format: str, spec: PretrainedSpec, trusted: bool) -> Usage:
    family = (read_json(export / "config.json") or read_json(export / SOURCE / "config.json"))["model_type"]
    is_chat = any(export.glob("chat_template.*"))
    code = code_of(
        "nbtrain.engines.caption.snippets.pretrained",
        IS_CHAT=is_chat,
        DROPS_END=family != "blip",
        IS_SQUARED=bool(spec.square),
        SIDE=spec.square,
        IS_ASKED=spec.prompt is None,
        PROMPT=spec.prompt,
        BEAMS=spec.num_beams,
        NEW_TOKENS=spec.max_new_tokens,
        **loading_blanks(export, format, "AutoModelForImageTextToText", trusted),
    )
    example = ("photo.jpg", "What is in the picture?") if spec.prompt is None else "photo.jpg"
    task = "image-text-to-text" if is_chat else "image-to-text"
    return Usage("transformers", (*packages_of(format), "torchvision", "pillow"), code, example, task)

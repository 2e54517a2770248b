"""How a captioner is handed over. One with our own decoders has nbtrain's own format."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.caption.data.locating import relocated
from nbtrain.engines.caption.spec import PRETRAINED, PretrainedSpec
from nbtrain.engines.caption.usage import pretrained_usage
from nbtrain.engines.exporter import GENERATED_ROWS, Call, Chunk, Exporter, Trial, as_source, sampled
from nbtrain.engines.pretrained_exporter import PretrainedExporter, menu_of
from nbtrain.models.exports.snippets import Usage, through_nbtrain

_CHUNK_IMAGES = 256


class CaptionExporter(PretrainedExporter):
    engine, formats, kind = "caption", ("transformers", "adapter"), "A vision-language model"

    @property
    def spec(self) -> PretrainedSpec | None:
        return PretrainedSpec.load(Path(self.model))

    @staticmethod
    def menu(options: Mapping[str, Any]) -> dict[str, Mapping[str, tuple[str, ...]]]:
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


EXPORTER = CaptionExporter

"""How a captioner is handed over. Its format is nbtrain's own."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.sources import Source
from nbtrain.engines.exporter import GENERATED_ROWS, Call, Chunk, Exporter, Trial, as_source, sampled
from nbtrain.models.exports.snippets import Usage, through_nbtrain

_CHUNK_IMAGES = 256


class CaptionExporter(Exporter):
    engine = "caption"

    @staticmethod
    def menu(options: Mapping[str, Any]) -> dict[str, Mapping[str, tuple[str, ...]]]:
        return {"nbtrain": {}}

    def choose(self, format: str = "nbtrain") -> dict[str, Any]:
        if format != "nbtrain":
            raise InputError(f"A captioner has only nbtrain's own format, and not {format}. Leave format out.")
        return {"format": format}

    def write(self, call: Call, folder: Path, choice: Mapping[str, Any]) -> list[str]:
        return super().write(call, folder, {})

    def read(self, source: Source) -> pd.DataFrame:
        raise InputError("A captioner's export is checked on its run's evaluation images. Leave check_data out.")

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        rows = sampled(rows, most or GENERATED_ROWS)
        return Trial([row.to_frame().T for _, row in rows.iterrows()], rows)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        """Through an evaluation, which finds the images of a project that has moved."""
        return list(call("evaluation", as_source(pd.concat(inputs))).predictions["prediction"])

    def metrics(self, call: Call, rows: pd.DataFrame) -> dict[str, Any]:
        return dict(call("evaluation", as_source(rows)).metrics)

    def usage(self, export: Path, format: str) -> Usage:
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

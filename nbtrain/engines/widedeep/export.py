"""How a click model is handed over: as one SavedModel, with or without what it takes to train on."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, did_you_mean, listing
from nbtrain.data.sources import Source
from nbtrain.engines.widedeep.data.schema import Schema
from nbtrain.engines.widedeep.options import is_recommending
from nbtrain.engines.widedeep.recommend.export import RecommendExporter
from nbtrain.engines.widedeep.saved_model.inputs import input_names, numeric_columns, output_names, text_rows
from nbtrain.export.exporter import CHECKED_ROWS, Call, Chunk, Exporter, Menu, Trial, as_source, sampled
from nbtrain.export.usage import Usage, code_of

FORMATS = ("trainable", "savedmodel")
_SERVING = """\
TF Serving takes this folder as one version of a model:

```sh
mkdir -p models/clicks && cp -r THIS_FOLDER models/clicks/1
tensorflow_model_server --rest_api_port=8501 --model_name=clicks --model_base_path="$PWD/models/clicks"
```

The default signature takes each column as text, as a CSV file holds it, with `""` for a missing value. It gives
OUTPUTS, and the share of the row's values that are `unseen`."""


class WideDeepExporter(Exporter):
    @cached_property
    def schema(self) -> Schema:
        return Schema.load(Path(self.model))

    @staticmethod
    def menu(options: Mapping[str, Any]) -> Menu:
        return RecommendExporter.menu(options) if is_recommending(options) else {format: {} for format in FORMATS}

    def choose(self, format: str | None = None) -> dict[str, Any]:
        if (format := str(format or FORMATS[0])) not in FORMATS:
            raise InputError(
                f"A click model has no format {format}.{did_you_mean(format, FORMATS)} Choose from {listing(FORMATS)}."
            )
        return {"format": format}

    def read(self, source: Source) -> pd.DataFrame:
        return next(self._aligned(source, labelled=True), pd.DataFrame())

    def trial(self, rows: pd.DataFrame, most: int | None, format: str) -> Trial:
        if rows.empty:
            return Trial([], None)
        self._rows = self.read(as_source(sampled(rows, most or CHECKED_ROWS)))
        return Trial(text_rows(self._rows, self.schema), self._rows)

    def ask(self, call: Call, inputs: list[Any], decoding: Mapping[str, Any], format: str) -> list[Any]:
        """The run gets the trial's rows with their own types, so that turning them into text is checked too."""
        outputs = call("predict", as_source(self._rows)).drop(columns="unseen").to_numpy()
        return list(outputs) if self.schema.targets[1:] else outputs[:, 0].tolist()

    def usage(self, export: Path, format: str) -> Usage:
        names = input_names(self.schema)
        outputs = output_names(self.schema)
        blanks = {
            "INPUT_NAMES": names,
            "OUTPUT_NAMES": outputs,
            "OUTPUT_NAME": outputs[0],
            "HAS_SEVERAL": bool(outputs[1:]),
        }
        code = code_of("nbtrain.engines.widedeep.snippets.saved_model", **blanks)
        has_numbers = bool(numeric_columns(self.schema))
        numbers = " The signature `numbers` takes numeric columns as float64 instead, with NaN for a missing one."
        notes = _SERVING.replace("OUTPUTS", ", ".join(f"`{name}`" for name in outputs)) + numbers * has_numbers
        task = "tabular-classification" if self.schema.classes else "tabular-regression"
        return Usage("TensorFlow", ("tensorflow",), code, dict.fromkeys(names), task, notes)

    def chunks(self, source: Source) -> Iterator[Chunk]:
        for chunk in self._aligned(source, labelled=False):
            yield chunk, Source(source.name, frame=chunk[self.schema.inputs])

    def _aligned(self, source: Source, *, labelled: bool) -> Iterator[pd.DataFrame]:
        from nbtrain.engines.widedeep.data.parts import aligned_chunks  # It loads numba, which a panel's menu need not.

        return aligned_chunks(source, self.schema, self.hints, labelled=labelled, also=[self.schema.rank_by])

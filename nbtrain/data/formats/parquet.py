"""Parquet files, with what `datasets` has declared in them."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from nbtrain.core.errors import InputError, listing
from nbtrain.data import snapshots
from nbtrain.data.formats.reading import Reading
from nbtrain.data.objects import class_names, decoded, unique_names


def read_chunks(path: Path, reading: Reading, rows: int) -> Iterator[pd.DataFrame]:
    try:
        if snapshots.is_snapshot(path):
            yield snapshots.load(path)
            return
        file = pq.ParquetFile(path)
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features, label_names = described.get("info", {}).get("features") or {}, described.get("label_names", False)
        for name, feature in features.items():
            if names := class_names(feature):
                reading.declared.classes[name] = names
                if not label_names:
                    reading.declared.note(f"The numbers in {name} stand for {listing(names)}, counting from 0.")
        for batch in file.iter_batches(rows):
            chunk = decoded(batch.to_pandas(integer_object_nulls=True), features, label_names=label_names)
            yield chunk.set_axis(unique_names(chunk.columns), axis=1)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({error}). Write or download it again.") from None

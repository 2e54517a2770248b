"""Records of tf.train.Example from TFRecord files, without TensorFlow."""

import importlib.util
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import GZIP_ERRORS, open_bytes
from nbtrain.data.formats.reading import Reading
from nbtrain.data.limits import LINE_BYTES

_FIELD_HEAD_BYTES = 6


def is_tfrecord(path: Path) -> bool:
    """Parts often have no suffix, but each begins with a length and that length's checksum."""
    try:
        with open_bytes(path) as file:
            head = file.read(12)
    except GZIP_ERRORS:
        return False
    return len(head) == 12 and struct.unpack("<I", head[8:])[0] == _masked_crc(head[:8])


def read_records(path: Path, reading: Reading) -> Iterator[dict[str, Any]]:
    """A feature with one value gives that value, one with several a list, and one with none is absent."""
    features = _features_class()
    from google.protobuf.message import DecodeError
    from google.protobuf.wrappers_pb2 import BytesValue

    with open_bytes(path) as file:
        number = 0
        try:
            while head := file.read(12):
                number += 1
                size = struct.unpack("<QI", head)[0]
                if size > LINE_BYTES or len(body := file.read(size + 4)) < size + 4:
                    raise EOFError
                inner = BytesValue.FromString(body[:size]).value  # An Example has one field, which is its Features.
                if size - len(inner) > _FIELD_HEAD_BYTES:
                    reading.declared.skipped["feature_lists"] = None  # A SequenceExample has these as well.
                yield _as_record(features.FromString(inner))
        except (EOFError, struct.error, zlib.error):
            raise InputError(
                f"{path}, record {number}: the file is cut short or damaged. Write or copy it again."
            ) from None
        except DecodeError:
            raise InputError(
                f"{path}, record {number} is not a tf.train.Example. Write the data as those, or as Parquet."
            ) from None


def _as_record(features: Any) -> dict[str, Any]:
    record = {}
    for key, feature in features.feature.items():
        for field, held in feature.ListFields():
            values = (
                [value.decode(errors="backslashreplace") for value in held.value]
                if field.number == 1
                else held.value[:]
            )
            if values:
                record[key] = values if len(values) > 1 else values[0]
    return dict(sorted(record.items()))


@cache
def _features_class() -> Any:
    """Build TensorFlow's own schema, without its slow import. protobuf refuses another package's copy beside it."""
    package = PathFinder.find_spec("tensorflow")
    folders = [f"{folder}/core/example" for folder in (package and package.submodule_search_locations) or ()]
    spec = PathFinder.find_spec("feature_pb2", folders)
    if not spec or not spec.loader:
        raise InputError("Reading TFRecord files needs TensorFlow's schema: pip install tensorflow")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Features


def _masked_crc(data: bytes) -> int:
    """Compute CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

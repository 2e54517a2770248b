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


def is_tfrecord(path: Path) -> bool:
    """Parts often have no suffix, but each begins with a length and that length's checksum."""
    try:
        with open_bytes(path) as file:
            head = file.read(12)
    except GZIP_ERRORS:
        return False
    return len(head) == 12 and struct.unpack("<I", head[8:])[0] == _masked_crc(head[:8])


def read_records(path: Path, _reading: Reading) -> Iterator[dict[str, Any]]:
    """A feature with one value gives that value, one with several a list, and one with none is absent."""
    example = _example_class()
    from google.protobuf.message import DecodeError

    with open_bytes(path) as file:
        number = 0
        try:
            while head := file.read(12):
                number += 1
                size = struct.unpack("<QI", head)[0]
                if size > LINE_BYTES or len(body := file.read(size + 4)) < size + 4:
                    raise EOFError
                yield _as_record(example.FromString(body[:size]))
        except (EOFError, struct.error, zlib.error):
            raise InputError(
                f"{path}, record {number}: the file is cut short or damaged. Write or copy it again."
            ) from None
        except DecodeError:
            raise InputError(
                f"{path}, record {number} is not a tf.train.Example. Write the data as those, or as Parquet."
            ) from None


def _as_record(example: Any) -> dict[str, Any]:
    record = {}
    for key, feature in example.features.feature.items():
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
def _example_class() -> Any:
    """The tfrecord package's schema, loaded by itself: the package's `__init__` would import torch."""
    package = importlib.util.find_spec("tfrecord")
    spec = package and PathFinder.find_spec("example_pb2", package.submodule_search_locations)
    if not spec or not spec.loader:
        raise InputError("Reading TFRecord files needs the tfrecord package: pip install tfrecord")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Example


def _masked_crc(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

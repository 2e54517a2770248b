"""Records of tf.train.Example or SequenceExample from TFRecord files, without TensorFlow."""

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

_FEATURE_LISTS = 2
"""The number of the field that a SequenceExample has beside its Features."""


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
    schema = _schema()
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet
    from google.protobuf.wrappers_pb2 import BytesValue

    with open_bytes(path) as file:
        number = 0
        try:
            while head := file.read(12):
                number += 1
                size = struct.unpack("<QI", head)[0]
                if size > LINE_BYTES or len(body := file.read(size + 4)) < size + 4:
                    raise EOFError
                outer = BytesValue.FromString(body[:size])  # An Example has one field, which is its Features.
                features = schema.Features.FromString(outer.value).feature
                found = {key: values for key, feature in features.items() if (values := _values(feature))}
                record = {key: values if len(values) > 1 else values[0] for key, values in found.items()}
                for lists in (one.data for one in UnknownFieldSet(outer) if one.field_number == _FEATURE_LISTS):
                    for key, steps in schema.FeatureLists.FromString(lists).feature_list.items():
                        record[key] = [value for feature in steps.feature for value in _values(feature)]
                yield dict(sorted(record.items()))
        except (EOFError, struct.error, zlib.error):
            raise InputError(
                f"{path}, record {number}: the file is cut short or damaged. Write or copy it again."
            ) from None
        except DecodeError:
            raise InputError(
                f"{path}, record {number} is not a tf.train.Example. Write the data as those, or as Parquet."
            ) from None


def _values(feature: Any) -> list[Any]:
    values = (value for _, held in feature.ListFields() for value in held.value)
    return [value.decode(errors="backslashreplace") if isinstance(value, bytes) else value for value in values]


@cache
def _schema() -> Any:
    """Build TensorFlow's own schema, without its slow import. protobuf refuses another package's copy beside it."""
    package = PathFinder.find_spec("tensorflow")
    folders = [f"{folder}/core/example" for folder in (package and package.submodule_search_locations) or ()]
    spec = PathFinder.find_spec("feature_pb2", folders)
    if not spec or not spec.loader:
        raise InputError("Reading TFRecord files needs TensorFlow's schema: pip install tensorflow")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _masked_crc(data: bytes) -> int:
    """Compute CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

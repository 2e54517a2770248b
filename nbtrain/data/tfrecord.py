"""Records of tf.train.Example from TFRecord files, without TensorFlow."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError
from nbtrain.data.encodings import open_bytes
from nbtrain.data.limits import LINE_BYTES


def is_tfrecord(path: Path) -> bool:
    """Parts often have no suffix, but each begins with a length and that length's checksum."""
    try:
        with open_bytes(path) as file:
            head = file.read(12)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return False
    return len(head) == 12 and struct.unpack("<I", head[8:])[0] == _masked_crc(head[:8])


def read_records(path: Path, _encoding: str | None = None) -> Iterator[dict[str, Any]]:
    """A feature with one value gives that value, one with several a list, and one with none is absent."""
    example, broken = _example_class(path)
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
        except broken:
            raise InputError(
                f"{path}, record {number} is not a tf.train.Example. Write the data as those, or as Parquet."
            ) from None


def _as_record(example: Any) -> dict[str, Any]:
    record = {}
    for entry in example.features.feature:
        for field, held in entry.value.ListFields():
            values = (
                [value.decode(errors="backslashreplace") for value in held.value]
                if field.number == 1
                else held.value[:]
            )
            if values:
                record[entry.key] = values if len(values) > 1 else values[0]
    return dict(sorted(record.items()))


def _example_class(path: Path) -> tuple[Any, type[Exception]]:
    try:
        from google.protobuf.message import DecodeError
    except ImportError:
        raise InputError(f"Reading {path} needs the protobuf package: pip install protobuf") from None
    return _describe_example(), DecodeError


@cache
def _describe_example() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field = descriptor_pb2.FieldDescriptorProto
    # Each message's fields, numbered from 1: a name, a type or a message, and whether it repeats.
    messages: dict[str, list[tuple[str, Any, bool]]] = {
        "Bytes": [("value", field.TYPE_BYTES, True)],
        "Floats": [("value", field.TYPE_FLOAT, True)],
        "Integers": [("value", field.TYPE_INT64, True)],
        "Feature": [("bytes_list", "Bytes", False), ("float_list", "Floats", False), ("int64_list", "Integers", False)],
        "Entry": [("key", field.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field_name, kind, repeats) in enumerate(fields, 1):
            typed: Any = (
                {"type": field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            )
            message.field.add(
                name=field_name, number=number, label=field.LABEL_REPEATED if repeats else field.LABEL_OPTIONAL, **typed
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _masked_crc(data: bytes) -> int:
    """CRC-32C, rotated and offset as the format asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 * (crc & 1))
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF

"""Whether a model that predicts may compute in 16 bits. This needs no framework, so a model server can set it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_in_float32 = ContextVar("in_float32", default=False)


@contextmanager
def float32_products(wanted: bool) -> Iterator[None]:
    """Give the answers of the same weights held in float32, which are what an export is compared with."""
    token = _in_float32.set(wanted)
    try:
        yield
    finally:
        _in_float32.reset(token)


def may_use_16_bits() -> bool:
    return not _in_float32.get()

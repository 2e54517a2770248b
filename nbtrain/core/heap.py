"""Whether glibc keeps the memory that large tensors free, which is faster, or gives it back, which leaves no gaps."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

HUGE_PAGES = "glibc.malloc.hugetlb=1"
"""A value for GLIBC_TUNABLES, under which rows that are scattered over a large table are quicker to reach."""
KEEP_FREED = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=2147483648:{HUGE_PAGES}"
"""A value for GLIBC_TUNABLES. Without it, a CPU spends a third of a small model's step on page faults."""

_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4
_LARGE_BYTES, _MOST_MAPPINGS = 2**20, 65536
_is_for_good = False


def give_back_from_now_on() -> None:
    global _is_for_good
    _is_for_good = True
    _map_large_blocks(_MOST_MAPPINGS)


@contextmanager
def giving_back() -> Iterator[None]:
    """Give freed memory back to the system, for work that keeps small results of large temporaries.

    In one heap, each would strand the space before it.
    """
    _map_large_blocks(_MOST_MAPPINGS)
    try:
        yield
    finally:
        _map_large_blocks(_MOST_MAPPINGS if _is_for_good else 0)


def _map_large_blocks(most: int) -> None:
    """Only a process that was started with our setting is changed."""
    library = ctypes.CDLL(None)
    if KEEP_FREED in os.environ.get("GLIBC_TUNABLES", "") and hasattr(library, "malloc_trim"):
        library.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        library.mallopt(_M_MMAP_MAX, most)
        library.malloc_trim(0)

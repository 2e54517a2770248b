import os
import platform
import subprocess
import sys

import pytest

from nbtrain.core import heap

SCRIPT = """
import psutil
from nbtrain.core import heap

def megabytes_kept():
    before = psutil.Process().memory_info().rss
    block = b"x" * 100_000_000
    del block
    return round((psutil.Process().memory_info().rss - before) / 1e8) * 100

with heap.giving_back():
    print(megabytes_kept())
print(megabytes_kept())
heap.give_back_from_now_on()
with heap.giving_back():
    pass
print(megabytes_kept())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is tuned.")
def test_a_worker_keeps_freed_memory_except_when_told_to_give_it_back():
    variables = os.environ | {"GLIBC_TUNABLES": heap.KEEP_FREED}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], env=variables, text=True).split() == [
        "0",
        "100",
        "0",
    ]

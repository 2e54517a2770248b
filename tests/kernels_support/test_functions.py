"""A function from the user's own modules reaches every worker as it was at launch."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from folders import write

from nbtrain.kernels_support.store import functions

REWARDS = """
import threading
import shop.prices
LOCK = threading.Lock()
def reward():
    from shop.late import bonus
    return 1 + shop.prices.price() + bonus.AMOUNT
"""


@pytest.fixture
def rewards(monkeypatch):
    for name, text in {
        "my_rewards.py": REWARDS,
        "shop/prices.py": "from .tax import RATE\ndef price(): return 10 * RATE",
        "shop/tax.py": "RATE = 1",
        "shop/late/bonus.py": "AMOUNT = 100",
    }.items():
        write(name, text)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield importlib.import_module("my_rewards")
    for name in [name for name in sys.modules if name.partition(".")[0] in ("my_rewards", "shop")]:
        del sys.modules[name]


def in_a_worker(packed):
    for suffix, content in packed.files.items():
        Path(f"reward{suffix}").write_bytes(content)
    code = "import pathlib; from nbtrain.kernels_support.store import functions"
    code += (
        f"; f = functions.unpack(pathlib.Path('reward.pickle')); print(functions.differs_from(f, '{packed.key}'), f())"
    )
    return subprocess.check_output([sys.executable, "-P", "-B", "-c", code], text=True).split()


def test_edits_after_launch_do_not_reach_the_worker(rewards):
    packed = functions.pack(rewards.reward, "--reward")
    write("my_rewards.py", REWARDS.replace("1 +", "2 +"))
    write("shop/tax.py", "RATE = 2")
    Path("shop/late/bonus.py").unlink()
    assert in_a_worker(packed) == ["False", "111"]


def test_an_edit_that_was_not_reloaded_does_not_reach_the_worker(rewards):
    write("my_rewards.py", REWARDS.replace("1 +", "2 +"))
    assert in_a_worker(functions.pack(rewards.reward, "--reward")) == ["False", "111"]


@pytest.mark.parametrize(
    ("edited", "matters"), [("shop/tax.py", True), ("shop/late/bonus.py", True), ("my_rewards.py", False)]
)
def test_a_function_is_known_by_the_modules_that_it_calls_and_not_by_its_neighbours(rewards, edited, matters):
    before = functions.pack(rewards.reward, "--reward")
    write(edited, Path(edited).read_text() + "\nOTHER = 1")
    after = functions.pack(rewards.reward, "--reward")
    assert (after.key, after.imports != before.imports) == (before.key, matters)


def test_a_worker_gets_the_kernels_function_where_the_file_gives_another(rewards):
    write("shop/weights.py", "WEIGHT = 1\ndef reward(): return 2 * WEIGHT")
    importlib.invalidate_caches()
    module = importlib.import_module("shop.weights")
    module.WEIGHT = 7
    write("shop/weights.py", "WEIGHT = 1\ndef reward(): return 5 * WEIGHT")
    assert in_a_worker(functions.pack(module.reward, "--reward")) == ["False", "14"]

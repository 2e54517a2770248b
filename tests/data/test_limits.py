"""Oversized inputs are cheap, or are refused at once."""

import json
import os
import subprocess
import sys

import pytest
from helpers import PROJECT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")


@pytest.mark.wide
def test_oversized_inputs_under_a_cap_on_memory_and_time(bert, resnet, workspace):
    script = PROJECT / "tests" / "support" / "oversized.py"
    # A GPU's driver, Arrow's own allocator and each further thread would reserve memory that counts against the cap.
    lean = {"CUDA_VISIBLE_DEVICES": "", "TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}
    lean["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    subprocess.run([sys.executable, script, bert, resnet], check=True, env=os.environ | lean)
    outcomes = json.loads((workspace / "outcomes.json").read_text())
    results = {name: outcome["result"] for name, outcome in outcomes.items()}
    assert "holds over 500.0 MB once it is unpacked" in results.pop("packed_csv")
    assert "takes up to 20,000" in results.pop("too_many_classes")
    assert results == {
        "long_json": "classify",
        "huge_image": 1,
        "huge_cell": 18,
        "long_query": 3000,
        "many_classes": True,
        "thin_image": [1, 3, 256, 256],
    }
    assert outcomes["huge_image"]["peak"] < 600e6  # The most so far: what a kernel would have needed.
    assert outcomes["huge_cell"]["peak"] < 2e9
    assert max(outcome["seconds"] for outcome in outcomes.values()) < 60

"""nbtrain doctor, on a machine that works and on one whose GPU torch cannot use."""

import subprocess
import sys
from pathlib import Path

import pytest
from folders import put_scripts_on_path, script


@pytest.mark.wide
def test_the_doctor_tries_each_device_and_names_the_one_that_fails(monkeypatch):
    put_scripts_on_path(monkeypatch)
    script("nvidia-smi", 'echo "GPU-absent, 16000, 16000"')
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    done = subprocess.run([sys.executable, "-m", "nbtrain", "doctor"], capture_output=True, text=True)
    header, on_cpu, on_gpu = done.stdout.split("PyTorch on ")
    assert "torch 2." in header and "transformers 5." in header and on_cpu.count("  ok: ") == 2
    assert on_gpu.count("FAULT") == 2 and "--device cuda cannot be used" in on_gpu and "ok: a click model" in on_gpu
    assert done.returncode == 1 and "2 faults" in done.stderr
    assert {path.name for path in Path().iterdir()} == {"bin", ".gpus"}

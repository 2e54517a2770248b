"""These tests need an NVIDIA GPU, real or pretend, and no network. `make test-gpu` runs them."""

import os

import pytest
from helpers import need

from nbtrain.kernels_support.execution import gpus


@pytest.fixture(autouse=True)
def offline_on_a_gpu(monkeypatch):
    need(gpus.visible_gpus(), "there is no GPU; make test-gpu pretends one")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def has_bf16():
    return gpus.have_bf16(gpus.visible_gpus())


@pytest.fixture
def pretend():
    """The pretend GPU's records of what ran on it, emptied."""
    if "PRETEND_GPU" not in os.environ:
        pytest.skip("this reads the pretend GPU's own records")
    import pretend_cuda

    pretend_cuda.attention_calls.clear()
    pretend_cuda.operations.clear()
    return pretend_cuda

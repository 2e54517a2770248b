"""What a GPU needs of a step, as far as a CPU can show it: the host never waits for the device, and shapes repeat."""

import importlib
import traceback

import numpy as np
import pytest
import torch
from helpers import PROJECT, usual_difference
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from nbtrain.training.fast_paths import selection
from nbtrain.training.fit import TorchLoop
from nbtrain.training.layout import Layout, round_up
from nbtrain.training.step import Step

KINDS = ("classify", "mlm", "lm", "sft", "rm", "dpo", "translate")


class Waits(TorchDispatchMode):
    """Collects the operations that would make the host wait for a GPU, with the line that called each."""

    def __init__(self):
        super().__init__()
        self.found, self.operations, self.on_the_host = set(), 0, False

    def note(self, name):
        if not self.on_the_host:
            frames = [frame for frame in traceback.extract_stack()[:-2] if "/torch/" not in frame.filename]
            self.found.add(f"{name} at {frames[-1].filename}:{frames[-1].lineno}")

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.operations += 1
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
        if "index" in str(function) and isinstance(arguments[1], list | tuple):  # These search only for a mask.
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if waits:
            self.note(function)
        return function(*arguments, **keywords or {})


class Reads(TorchFunctionMode):
    """On a CPU, these never reach the dispatcher."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
            self.waits.note(function.__name__)
        return function(*arguments, **keywords or {})


@pytest.fixture
def shapes(monkeypatch):
    """Lays batches out as on a GPU, and collects their shapes."""
    seen, forward_backward = [], Step.forward_backward

    def noting(self, batch):
        seen.append(tuple(value.shape if torch.is_tensor(value) else value for value in batch.values()))
        return forward_backward(self, batch)

    monkeypatch.setattr(selection, "Layout", lambda fixed_shapes: Layout(fixed_shapes=True))
    monkeypatch.setattr(Step, "forward_backward", noting)
    return seen


@pytest.fixture
def waits(monkeypatch):
    """Watches every step, except for the building of its batches, which is the host's own work."""
    watcher, train_step, prepare = Waits(), TorchLoop.train_step, Step._prepare

    def watched(*arguments):
        with watcher, Reads(watcher):
            return train_step(*arguments)

    def on_the_host(*arguments):
        watcher.on_the_host = True
        prepared = prepare(*arguments)
        watcher.on_the_host = False
        return prepared

    monkeypatch.setattr(TorchLoop, "train_step", watched)
    monkeypatch.setattr(Step, "_prepare", on_the_host)
    return watcher


@pytest.mark.matrix("mlm")
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_never_waits_for_the_device(kind, short_run, shapes, waits):
    short_run(kind, compile="off", max_steps=2, grad_accum=2).train()
    assert waits.operations > 500
    assert not waits.found


def test_the_watcher_sees_each_kind_of_wait():
    values, watcher = torch.arange(4.0), Waits()
    for read in (values.nonzero, values.tolist, values[0].item, lambda: values[values > 1], lambda: bool(values[0])):
        watcher.found.clear()
        with watcher, Reads(watcher):
            read()
        assert watcher.found


@pytest.mark.matrix("mlm")
@pytest.mark.parametrize("kind", KINDS)
def test_fixed_shapes_repeat_and_change_no_result(kind, short_run, request):
    plain = short_run(kind, "plain", compile="off", max_steps=24).train()
    seen = request.getfixturevalue("shapes")
    fixed = short_run(kind, "fixed", compile="off", max_steps=24).train()
    assert len(set(seen)) <= len(seen) // 2
    assert usual_difference(plain.trained, fixed.trained) < 1e-5


def test_sizes_are_few_and_waste_little():
    needed = np.arange(1, 4097)
    sizes = np.array([round_up(int(size)) for size in needed])
    assert len(set(sizes)) == 32
    assert (needed <= sizes).all() and (sizes <= np.maximum(needed + 7, 1.25 * needed)).all()


def test_nothing_subclasses_trainer():
    import transformers

    for path in (PROJECT / "nbtrain/training").glob("[a-z]*.py"):
        importlib.import_module(f"nbtrain.training.{path.stem}")
    assert not [kind for kind in transformers.Trainer.__subclasses__() if kind.__module__.startswith("nbtrain")]

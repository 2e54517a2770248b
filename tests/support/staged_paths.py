"""Fast paths that behave as a test says, and a clock by which they gain or lose."""

from recorder import Recorder

from nbtrain.training.fast_paths import layers, selection, trials

_keep_first_token, _start = layers.keep_first_token, selection.FastPaths.start


class Clock:
    """Each reading is a pass later, which takes a second over the speeds of the paths that are on."""

    def __init__(self, speeds):
        self.speeds, self.now, self.readings, self.paths = speeds, 0.0, 0, None

    def perf_counter(self):
        seconds = 1.0
        for name in self.paths.in_use:
            seconds /= self.speeds.get(name, 1)
        self.now += seconds
        self.readings += 1
        return self.now


def _differs(model):
    return model.classifier.register_forward_hook(lambda module, inputs, output: 2 * output).remove


def stage(monkeypatch, speeds, fault=None, *, start_seconds=0):
    """Runs of ten passes are then long enough to time. The fault and the slow start are those of last-layer."""
    clock = Clock(speeds)

    def start(paths, workload):
        clock.paths = paths
        _start(paths, workload)

    def last_layer(model):
        clock.now += start_seconds
        return {"differs": _differs, "raises": lambda model: 1 / 0, None: _keep_first_token}[fault](model)

    monkeypatch.setattr(selection.FastPaths, "start", start)
    monkeypatch.setattr(selection.FastPaths, "_recorder_class", lambda paths: Recorder if "graphs" in speeds else None)
    monkeypatch.setattr(layers, "keep_first_token", last_layer)
    monkeypatch.setattr(trials, "time", clock)
    monkeypatch.setattr(selection, "time", type("Still", (), {"perf_counter": lambda: clock.now}))
    monkeypatch.setattr(selection, "_PASSES_TO_TIME", 10)
    monkeypatch.setattr(selection, "_PASSES_TO_TIME_ON_CPU", 10)
    return clock


def loss_with_a_fault(fault, log):
    """Return a --loss that, in a real worker, gives last-layer this fault and logs each time that it is tried."""

    def loss(logits, labels):
        import os
        import signal

        import torch

        from nbtrain.training.fast_paths import layers

        def last_layer(model):
            with open(log, "a") as file:  # noqa: PTH123
                print(os.getpid(), file=file)
            if fault == "crashes":
                os.kill(os.getpid(), signal.SIGSEGV)
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        layers.keep_first_token = last_layer
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")

    return loss

"""Choosing a device, against stand-ins for what this machine lacks."""

import threading
from pathlib import Path

import pytest
import torch
from folders import bare_run, put_scripts_on_path, script
from helpers import until
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

import nbtrain
from nbtrain import InputError
from nbtrain.engines.nmt_compress.compress import codes
from nbtrain.kernels_support.execution import children, failures, gpus, worker_group
from nbtrain.kernels_support.execution.supervisor import Supervisor
from nbtrain.kernels_support.serving.model_client import allowed_gpus, find_place
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.training import ranks
from nbtrain.training.context import Context
from nbtrain.training.ranks import join


@pytest.fixture
def machine(monkeypatch):
    """Call with each GPU's free MiB out of 16,000, or with the names of its MIG slices."""
    put_scripts_on_path(monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def describe(**cards):
        table, listed = [], []
        for number, (name, free) in enumerate(cards.items()):
            slices = free if isinstance(free, list) else []
            table.append(f"GPU-{name}, [N/A], [N/A]" if slices else f"GPU-{name}, {free}, 16000")
            listed.append(f"GPU {number}: NVIDIA A30 (UUID: GPU-{name})")
            listed += [f"  MIG 1g.6gb      Device  {at}: (UUID: MIG-{one})" for at, one in enumerate(slices)]
        table, listed = "\n".join(table), "\n".join(listed)
        script("nvidia-smi", f'if [ "$1" = -L ]; then echo "{listed}"; else echo "{table}"; fi')

    return describe


def placed(name, **options):
    supervisor = Supervisor(bare_run(name, **options))
    supervisor._place()
    return supervisor.lease.gpus if supervisor.lease else []


def test_the_emptiest_gpu_is_taken_and_a_full_one_is_waited_for(machine):
    machine(a=200, b=9000, c=15_000)
    assert (placed("first"), placed("second")) == (["GPU-c"], ["GPU-b"])
    waiting = Supervisor(bare_run("third"))
    thread = threading.Thread(target=waiting._place, daemon=True)
    thread.start()
    assert until(lambda: waiting.folder._written_state().get("waiting")) == "Waiting for a free GPU"
    machine(a=15_000, b=9000, c=15_000)
    thread.join(10)
    assert waiting.lease.gpus == ["GPU-a"]


def test_a_gpu_that_is_named_is_trained_on_and_served_from(machine):
    machine(a=15_000, b=100, c=9000)
    assert placed("first", device="cuda:1") == ["GPU-b"]
    places = [find_place(allowed_gpus(device), lambda _: False) for device in ("cuda:2", "cuda:7", "cpu")]
    assert [place.lease and place.lease.gpus for place in places] == [["GPU-c"], ["GPU-a"], None]


def test_mig_slices_are_gpus_of_their_own(machine, monkeypatch):
    machine(aa=["x", "y"], bb=15_000)
    assert gpus.visible_gpus() == ["MIG-x", "MIG-y", "GPU-bb"]
    assert [placed(name) for name in "abc"] == [["GPU-bb"], ["MIG-x"], ["MIG-y"]]
    with pytest.raises(InputError, match="MIG slices cannot train together"):
        gpus.check_placement("auto", 2, may_share=False)
    for allowed, expected in {"MIG-y": ["MIG-y"], "GPU-b": ["GPU-bb"], "1,-1,0": ["GPU-bb"]}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
        assert gpus.visible_gpus() == expected


def test_widedeep_holds_only_a_gpu_that_it_can_use_and_its_ranks_share_that(machine, monkeypatch):
    machine(a=15_000)
    nbtrain.widedeep("sample:clicks", limit=100, procs=4, check=True)
    monkeypatch.setattr(gpus, "are_usable", lambda: False)
    assert placed("plain", engine="widedeep", procs=4) == []
    advice = read_events(Path("nbtrain_runs/plain-000000/events.jsonl"))[0]["text"]
    assert advice.index("a new environment without PyTorch") < advice.index("tensorflow[and-cuda]")
    with pytest.raises(InputError, match=r"tensorflow\[and-cuda\]"):
        placed("named", engine="widedeep", device="cuda")
    monkeypatch.setattr(gpus, "are_usable", lambda: True)
    assert placed("able", engine="widedeep", procs=4) == ["GPU-a"]


@pytest.mark.parametrize(
    ("build", "driver", "card", "expected"),
    [
        (None, (13, 0), None, "built for the CPU alone"),
        ("13.0", (12, 2), None, r"driver is too old: it supports CUDA 12\.2.*torch built for CUDA 12"),
        ("13.0", (13, 0), (6, 0), r"compute capability 6\.0\) is too old.*an older CUDA"),
        ("12.6", (13, 0), (12, 0), "too new.*a newer CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(build, driver, card, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(ranks, "driver_version", lambda: driver)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(card))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_86", "sm_90a"])
    with pytest.raises(InputError, match=expected):
        join(Context(Path("stage"), device="cuda", insists_on_device=True))
    events = []
    assert join(Context(Path("stage"), sink=events.append, device="cuda")).type == "cpu"
    assert "The CPU trains" in events[0]["text"]
    if card:
        card = (8, 9)
        assert ranks.cuda_problem() is None


@pytest.mark.parametrize(("insists", "notes"), [(False, 1), (True, 0)])
def test_a_mac_is_told_of_its_gpu_unless_it_asked_for_the_cpu(insists, notes, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    events = []
    assert join(Context(Path("stage"), sink=events.append, insists_on_device=insists)).type == "cpu"
    assert ["--device mps" in event["text"] for event in events] == [True] * notes


def test_codebooks_are_fitted_without_float64_on_an_apple_gpu():
    class AsMps(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.__getitem__:  # It would ask for the real device.
                return args[0].new_empty(torch.empty(args[0].shape)[args[1]].shape)
            result = function(*args, **kwargs or {})
            assert not (torch.is_tensor(result) and result.device.type == "mps" and result.dtype == torch.float64)
            return result

    with FakeTensorMode(), AsMps():
        rows, chosen = torch.empty(9, 4, device="mps"), torch.empty(9, 2, dtype=torch.long, device="mps")
        books = codes._fit_books(rows, chosen, (2, 4), torch.empty(9, device="mps"))
    assert (books.device.type, books.shape) == ("mps", (2, 4, 4))


@pytest.mark.parametrize(("platform", "provider"), [("linux", "shm"), ("darwin", None)])
def test_mpi_is_told_of_the_shm_provider_only_where_its_wheel_has_it(platform, provider, monkeypatch):
    monkeypatch.setattr("sys.platform", platform)
    monkeypatch.setattr(children, "start_child", lambda module, arguments, variables, log, launcher: variables)
    assert worker_group.start_mpi("worker", [], {}, Path("log"), 2).get("FI_PROVIDER") == provider


@pytest.mark.parametrize(
    ("options", "resolved", "advice"),
    [
        ({}, {"batch_size": 64}, "resume(batch_size=32, grad_accum=2)"),
        ({"dpo_batch_size": None}, {"dpo_batch_size": 8}, "resume(batch_size=4, grad_accum=2)"),
        ({"dpo_batch_size": 6}, {"dpo_batch_size": 6}, "resume(dpo_batch_size=3, grad_accum=2)"),
        ({"dpo_batch_size": None}, {}, "a small batch_size"),
    ],
)
def test_advice_on_memory_names_the_batch_that_the_stage_chose(options, resolved, advice):
    trained = failures.as_trained({"procs": 1, "batch_size": None, "grad_accum": 1} | options, resolved, "dpo")
    assert advice in failures.explain({0: 1}, {0: failures.record_of(MemoryError(), Path())}, trained, "")

"""`auto` keeps a fast path only where the device finds it equal and faster. tests/gpu has the cases of a GPU."""

from pathlib import Path

import pytest
import torch
import transformers
from helpers import easy, largest_difference, paths_in_use, usual_difference
from staged_paths import loss_with_a_fault, stage

import nbtrain
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.training.context import Stopped
from nbtrain.training.fast_paths import outcomes, selection
from nbtrain.training.step import Step


def test_timing_changes_neither_the_weights_nor_the_doubts(short_run, bert, monkeypatch):
    untimed = short_run("classify", "untimed", model=bert).train()  # With dropout.
    stage(monkeypatch, {"last-layer": 1.5})
    timed = short_run("classify", "timed", model=bert).train()
    assert paths_in_use(timed) == "last-layer,mask-pool" and "is 1.5 times as fast" in timed.said("note")
    assert largest_difference(untimed.trained, timed.trained) == 0
    doubts = [next(Path(run.folder).glob("train/checkpoints/*/resume/doubts.npy")) for run in (untimed, timed)]
    assert doubts[0].read_bytes() == doubts[1].read_bytes()


def test_the_real_clock_times_a_path(short_run, monkeypatch):
    monkeypatch.setattr(selection, "_PASSES_TO_TIME_ON_CPU", 10)
    short_run("sft").train()
    _, heading, *rows = outcomes.table()
    assert "llama of" in heading and "on a CPU" in heading
    assert [row.split()[0] for row in rows] == ["last-layer", "packed"] and all("ms a pass" in row for row in rows)


def test_a_path_that_loses_is_timed_once_and_a_resumed_run_keeps_its_choice(short_run, monkeypatch):
    clock = stage(monkeypatch, {"last-layer": 0.5})
    first = short_run("classify", "first")
    with pytest.raises(Stopped):
        first.train(stop_at=5)
    assert paths_in_use(first) == "off" and "0.50 times as fast" in first.said("note")
    clock.readings, clock.speeds = 0, {"last-layer": 2}
    assert paths_in_use(short_run("classify", "second").train()) == "off"
    for file in Path(".state/nbtrain/fast-paths").iterdir():
        file.unlink()
    assert paths_in_use(first.train()) == "off" and not clock.readings
    assert paths_in_use(short_run("classify", "third").train()) == "last-layer"


@pytest.mark.parametrize(("speed", "paths"), [(3, "last-layer,graphs"), (1.05, "last-layer")])
def test_a_path_that_is_not_proven_must_clearly_gain(speed, paths, short_run, monkeypatch):
    stage(monkeypatch, {"graphs": speed})
    plain, auto = (short_run("classify", name, compile=name).train() for name in ("off", "auto"))
    assert paths_in_use(auto) == paths
    assert usual_difference(plain.trained, auto.trained) < 2e-5


def test_a_path_that_ends_its_worker_is_left_out_by_the_next(bert):
    log = Path("tried").absolute()
    run = nbtrain.finetune(
        easy(), model=bert, loss=loss_with_a_fault("crashes", str(log)), max_steps=60, lr=3e-3
    ).wait()
    notes = [event["text"] for event in read_events(run.path / "events.jsonl") if event["kind"] == "note"]
    assert "The fast path last-layer is not used: it ended its process." in notes
    assert len(log.read_text().split()) == 1 and run.metrics["accuracy"] == 1
    assert "it ended its process" in outcomes.table()[-1]


def test_graphs_are_the_first_to_go_when_memory_runs_out(short_run, monkeypatch):
    stage(monkeypatch, {"graphs": 3})
    plain = short_run("classify", "plain", compile="off", batch_size=1).train()
    passes = Step._passes

    def short_of_memory(step, rows, update):
        if update == 8 and step.fast_paths.captured:
            raise torch.OutOfMemoryError
        passes(step, rows, update)

    monkeypatch.setattr(Step, "_passes", short_of_memory)
    auto = short_run("classify", "auto", batch_size=1).train()
    assert "redone without CUDA graphs" in auto.said("note") and paths_in_use(auto) == "last-layer"
    assert usual_difference(plain.trained, auto.trained) < 2e-5


def test_rows_are_not_packed_for_a_model_that_convolves_across_them(short_run, llama):
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    config = transformers.AutoConfig.for_model(
        "lfm2", vocab_size=len(tokenizer), num_hidden_layers=2, layer_types=["conv", "full_attention"], **shape
    )
    for part in (transformers.AutoModelForCausalLM.from_config(config), tokenizer):
        part.save_pretrained("hybrid")
    run = short_run("lm", model="hybrid", max_steps=1).train()
    assert "packed is not used: one row would reach into the next" in run.said("note")

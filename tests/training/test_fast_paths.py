"""Each fast path gives the plain step's weights, and one that does not is dropped with a note."""

import pytest
import torch
from helpers import easy, largest_difference, paths_in_use, usual_difference
from recorder import Recorder
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from nbtrain import InputError
from nbtrain.training import used_rows
from nbtrain.training.fast_paths import kernels, layers
from nbtrain.training.fast_paths.selection import FastPaths


@pytest.fixture(autouse=True)
def tiny_tables_count(monkeypatch):
    monkeypatch.setattr(used_rows, "MIN_TABLE", 0)


@pytest.mark.matrix("mlm-off")
@pytest.mark.parametrize(
    ("kind", "paths"),
    [
        ("classify", "last-layer,used-rows"),
        ("mlm", "off"),  # Its embedding is tied to its head.
        ("lm", "packed"),
        ("sft", "last-layer,packed,used-rows"),
        ("rm", "last-layer,used-rows"),
        ("dpo", "last-layer,used-rows"),
    ],
)
def test_auto_gives_the_plain_steps_weights(kind, paths, short_run):
    plain, fast = (short_run(kind, name, compile=name).train() for name in ("off", "auto"))
    assert (paths_in_use(plain), paths_in_use(fast)) == ("off", paths)
    assert usual_difference(plain.trained, fast.trained) < 2e-5


@pytest.mark.parametrize("kind", ["classify", "sft"])
def test_a_resumed_run_on_the_fast_paths_equals_an_unbroken_one(kind, short_run, bert):
    from nbtrain.training.context import Stopped

    given = {"model": bert} if kind == "classify" else {}  # With dropout.
    whole, broken = short_run(kind, "whole", **given).train(), short_run(kind, "broken", **given)
    with pytest.raises(Stopped):
        broken.train(stop_at=5)
    assert paths_in_use(broken.train()).endswith("used-rows,mask-pool" if given else "used-rows")
    assert largest_difference(whole.trained, broken.trained) == 0


@pytest.mark.matrix("classify")
@pytest.mark.parametrize("kind", ["classify", "lm", "dpo", "translate"])
def test_replayed_steps_give_the_plain_steps_weights(kind, short_run, monkeypatch):
    monkeypatch.setattr(FastPaths, "_recorder_class", lambda self: Recorder)
    monkeypatch.setattr(Recorder, "replays", 0)
    plain, replayed = (short_run(kind, name, compile=name, grad_accum=2).train() for name in ("off", "graphs"))
    assert paths_in_use(replayed) == "graphs" and Recorder.replays > 8
    assert usual_difference(plain.trained, replayed.trained) < 2e-5


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_activations_see_the_same_fast_paths_and_masks(reentrant, short_run, bert):
    settings = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    recomputed = short_run("classify", "again", model=bert, gradient_checkpointing=True, trainer_arg=settings).train()
    assert paths_in_use(recomputed) == "last-layer," * (not reentrant) + "used-rows,mask-pool"
    kept = short_run("classify", "kept", model=bert, compile=paths_in_use(recomputed)).train()
    assert usual_difference(kept.trained, recomputed.trained) < 1e-6


def attend_across_rows(module, query, key, value, given):
    return sdpa_attention_forward(module, query, key, value, None, **given)[0]


def doubled(forward, **settings):
    return lambda *arguments, **keywords: 2 * forward(*arguments, **keywords)


@pytest.mark.parametrize(
    ("kind", "path", "fault", "note"),
    [
        ("sft", "packed", (kernels, "_row_by_row", attend_across_rows), "differed from the plain step's"),
        ("sft", "layers", (torch, "compile", doubled), "differed from the plain step's"),
        ("classify", "graphs", (Recorder, "record", lambda self, work: lambda: None), "differed from the plain step's"),
        ("classify", "last-layer", (layers, "keep_first_token", lambda model: 1 / 0), "raised ZeroDivisionError"),
    ],
)
def test_a_faulty_path_is_dropped_with_a_note(kind, path, fault, note, short_run, monkeypatch):
    monkeypatch.setattr(FastPaths, "_recorder_class", lambda self: Recorder)
    monkeypatch.setattr(*fault)
    plain, faulty = (short_run(kind, name, compile=name).train() for name in ("off", path))
    assert paths_in_use(faulty) == "off"
    assert f"The fast path {path} is not used" in faulty.said("note") and note in faulty.said("note")
    assert usual_difference(plain.trained, faulty.trained) < 2e-5


@pytest.mark.wide
def test_compiled_layers_are_used_in_training_and_give_the_plain_steps_weights(short_run, monkeypatch):
    """Through Dynamo and AOTAutograd. Generating the kernels would take a minute, and is torch's own work."""
    graphs, compile_function = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda forward, **given: compile_function(forward, backend=counting, **given))
    plain, compiled = (short_run("classify", name, compile=name).train() for name in ("off", "layers"))
    assert paths_in_use(compiled) == "layers" and 0 < len(graphs) <= 4
    assert usual_difference(plain.trained, compiled.trained) < 2e-5


def test_on_says_what_it_cannot_use(short_run):
    run = short_run("classify", compile="on", max_steps=1).train()
    assert "graphs is not used: it needs an NVIDIA GPU" in run.said("note")
    assert "layers is not used: the run is too short to repay it" in run.said("note")
    with pytest.raises(InputError, match="auto, on, off"):
        short_run("classify", compile="fast").train()


@pytest.mark.parametrize("reads_every_token", [False, True])
def test_many_rows_are_predicted_as_few_are(reads_every_token, short_run):
    """With many, the last layer computes only the first token, unless the head turns out to read the others."""
    run = short_run("classify").train()
    predictor, texts, widths = run.predictor(), easy(rows=300)["text"].tolist(), []
    body = predictor.head.model.bert
    if reads_every_token:
        body.pooler.register_forward_pre_hook(lambda _, given: (given[0].mean(1, keepdim=True),))
    body.encoder.layer[-1].intermediate.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    texts = [" ".join((text.split() * 3)[:8]) for text in texts]  # Without padding, which that mean would include.
    many = predictor.predict(run.engine.inputs(texts))
    assert (widths[-1] > 1) == reads_every_token
    few = predictor.predict(run.engine.inputs(texts[:20]))
    assert widths[-1] > 1 and many["score"][:20].tolist() == pytest.approx(few["score"].tolist(), abs=1e-5)

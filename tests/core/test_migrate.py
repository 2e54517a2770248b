"""What each release stored still opens whole, is found by its line, answers as it did, and resumes."""

import importlib
import json
import re
from pathlib import Path

import pytest
import released
from IPython.core.interactiveshell import InteractiveShell

import nbtrain
from nbtrain import cli
from nbtrain.core import migrate
from nbtrain.core.files import read_json, write_json
from nbtrain.data import snapshots
from nbtrain.kernels_support.store.command_lines import line_going_on
from nbtrain.training.results import EVAL_ROWS, SIZES, OtherRows

LATEST = released.COMMITS[-1]


def same(values):
    return pytest.approx(values, rel=1e-4) if isinstance(values[0], float) else values


def losses_of(run, stage):
    history = run.history
    return history[history["stage"] == stage].set_index("step").filter(regex="^train_(log)?loss$").stack().dropna()


def run_line(line):
    shell = InteractiveShell.instance()
    try:
        shell.run_line_magic("load_ext", "nbtrain")
        return shell.run_line_magic(*line[1:].split(" ", 1))
    finally:
        InteractiveShell.clear_instance()


def folder_of(state, name):
    return next(Path(state, name).absolute().glob("*/run.json")).parent


@pytest.mark.matrix(
    "50c0fec-classify",
    "50c0fec-lora",
    "50c0fec-dpo",
    "50c0fec-ppo",
    "50c0fec-caption",
    "50c0fec-widedeep",
    "50c0fec-translate",
    "50c0fec-metric",
    "50c0fec-grpo",
)
@pytest.mark.parametrize(
    ("commit", "name"), [(commit, name) for commit in released.COMMITS for name in released.cases_of(commit)]
)
def test_a_released_run_opens_and_resumes(commit, name, workspace, monkeypatch, in_this_process):
    answers = released.unpack(workspace, commit)[name]
    engine, options, stage, example = released.cases_of(commit)[name]
    finished, stopped = folder_of("done", name), folder_of("stopped", name)

    monkeypatch.setenv("NBTRAIN_DIR", f"done/{name}")
    run = getattr(nbtrain, engine)(**options)
    assert (run.path, run.status) == (finished, "done")
    assert run.metrics == answers["metrics"]
    assert len(run.history) > 3
    assert run.predict(example)["prediction"].tolist() == same(answers["prediction"])
    export = Path("exports", name)
    exported = nbtrain.open_model(export / "actor" if (export / "actor").exists() else export)
    assert exported.predict(example)["prediction"].tolist() == same(answers["prediction"])

    held = snapshots.load(stopped / "stages" / stage / EVAL_ROWS)
    first_losses = losses_of(nbtrain.open_run(stopped), stage)[:2]
    monkeypatch.setenv("NBTRAIN_DIR", f"stopped/{name}")
    resumed = getattr(nbtrain, engine)(**options).wait()
    assert (resumed.path, resumed.status) == (stopped, "done")
    assert snapshots.load(stopped / "stages" / stage / EVAL_ROWS).index.equals(held.index)
    ours, theirs = losses_of(resumed, stage), losses_of(run, stage)
    assert ours.index[-1] == theirs.index[-1] and ours[: len(first_losses)].to_dict() == first_losses.to_dict()
    if name not in ("ppo", "grpo"):  # Their losses are about 0, whatever they have learned.
        assert ours[-8:].mean() == pytest.approx(theirs[-8:].mean(), rel=0.1)


def test_decisions_and_marks_are_whole_and_outlast_their_runs(workspace, monkeypatch, in_this_process):
    answers = released.unpack(workspace, LATEST)
    for name, key, labelled in (
        ("metric", "corrected", lambda run: run.corrected),
        ("grpo", "marks", lambda run: run.playground().marks),
    ):
        monkeypatch.setenv("NBTRAIN_DIR", f"done/{name}")
        run = nbtrain.open_run(folder_of("done", name))
        assert labelled(run).to_dict("list") == answers[key]
        assert not cli.main(["rm", run.name])
        engine, options, *_ = released.cases_of(LATEST)[name]
        again = getattr(nbtrain, engine)(**options | {"max_steps": 2})
        assert labelled(again).to_dict("list") == answers[key]
    assert len(answers["corrected"]["text"]) == 79


def test_a_stored_function_runs_once_it_is_trusted(workspace, in_this_process):
    released.unpack(workspace, LATEST)
    run = nbtrain.open_run(folder_of("done", "metric"))
    with pytest.raises(nbtrain.InputError, match="trust"):
        run.evaluate("reviews.csv")
    metrics = run.trust().evaluate("reviews.csv")
    assert metrics["agreement"] == pytest.approx(metrics["accuracy"])


def test_opening_rewrites_nothing_and_a_newer_format_is_refused(workspace):
    released.unpack(workspace)
    path = folder_of("done", "classify") / "run.json"
    stored = path.read_text()
    assert "--stratify" in nbtrain.open_run(path.parent).line and path.read_text() == stored
    write_json(path, json.loads(stored) | {"format": migrate.RUN_FORMAT + 1})
    with pytest.raises(nbtrain.InputError, match="newer nbtrain"):
        nbtrain.open_run(path.parent)


@pytest.mark.matrix("widedeep")
@pytest.mark.parametrize("name", ["classify", "lora", "caption", "widedeep", "translate"])
def test_a_run_whose_data_is_now_other_rows_is_refused_and_its_weights_can_be_trained_on(
    name, workspace, monkeypatch, in_this_process
):
    released.unpack(workspace)
    monkeypatch.setenv("NBTRAIN_DIR", f"stopped/{name}")
    run = nbtrain.open_run(folder_of("stopped", name))
    sizes = run.path / "stages" / released.CASES[name][2] / SIZES
    write_json(sizes, read_json(sizes) | {"train_rows": 1})
    with pytest.raises(OtherRows):
        run.resume()
    run._folder.write_state("failed")
    assert f"--model run:{run.name}" in (line := line_going_on(run._folder))
    assert run_line(f"{line} --check").examples


@pytest.mark.wide
def test_the_failure_gives_the_line_that_goes_on(workspace, monkeypatch):
    released.unpack(workspace)
    monkeypatch.setenv("NBTRAIN_DIR", "stopped/classify")
    run = nbtrain.open_run(folder_of("stopped", "classify"))
    held = snapshots.load(path := run.path / "stages/train" / EVAL_ROWS)
    snapshots.save(held.assign(text=held["text"] + "_x000D_"), path)
    with pytest.raises(
        nbtrain.RunFailed, match=r"other rows.* %finetune reviews\.csv .*--model run:reviews-1"
    ) as raised:
        run.resume().wait()
    assert snapshots.load(path)["text"].str.endswith("_x000D_").all()
    assert run_line(re.search("%finetune.*", str(raised.value))[0]).wait().status == "done"


def test_an_rlhf_stage_goes_on_with_the_records_that_it_saved(workspace, monkeypatch, in_this_process):
    released.unpack(workspace)
    run = nbtrain.open_run(folder_of("stopped", "dpo"))
    saved = run.path / "stages/dpo/eval.jsonl"
    saved.write_text(re.sub('"prompt": "', '"prompt": "Well. ', saved.read_text()))
    assert run.resume().status == "done"
    assert run.predictions["prompt"].str.contains("Well. ").all()


def test_a_pickle_may_name_a_module_that_has_moved():
    for old, new in migrate._MOVED_MODULES.items():
        present = importlib.import_module(new)
        name = next(name for name, value in vars(present).items() if getattr(value, "__module__", None) == new)
        assert migrate.unpickle(f"c{old}\n{name}\n.".encode()) is getattr(present, name)
    assert migrate.unpickle(b"cnbtrain.kernels_support.hosts\nHostedModel\n.").__name__ == "ServedModel"

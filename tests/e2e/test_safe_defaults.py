"""With no special flag, a line loses no work, runs no stranger's code and returns nothing stale."""

import json
import shutil
import stat
import time
from pathlib import Path

import pandas as pd
import pytest
from helpers import easy

import nbtrain
from nbtrain import InputError
from nbtrain.api.functions import remove_runs
from nbtrain.cli import main
from nbtrain.training import review

SHORT = {"max_steps": 2, "eval_every": 2}
REPLIES = pd.DataFrame({"prompt": [f"Why {n}?" for n in range(20)], "chosen": "The fox."})


def decided(run):
    """Drop one suspect and relabel another. Returns the rows that this should leave."""
    dropped, relabelled = review.read_queue(run.path)["rows"][:2]
    review.decide(run.path, {"position": dropped["position"], "action": "drop"})
    review.decide(
        run.path, {"position": relabelled["position"], "action": "relabel", "label": relabelled["suggestion"]}
    )
    expected = easy()
    expected.loc[relabelled["row"], "label"] = relabelled["suggestion"]
    return expected.drop(index=dropped["row"])


def corrected(run):
    return run.corrected[["text", "label"]]


@pytest.mark.parametrize("by_position_alone", [False, True])
def test_decisions_follow_their_rows_and_outlive_every_run(bert, in_this_process, by_position_alone):
    first = nbtrain.finetune(easy(), model=bert, name="a", **SHORT)
    expected = decided(first)
    if by_position_alone:
        lines = map(json.loads, (first.path / "decisions.jsonl").read_text().splitlines())
        kept = [{name: line[name] for name in line.keys() - {"row", "time"}} for line in lines]
        (first.path / "decisions.jsonl").write_text("\n".join(map(json.dumps, kept)))
        shutil.rmtree(first.path.parent / review.KEPT)
    second = nbtrain.finetune(easy(), model=bert, name="a", test=easy(), **SHORT)
    assert corrected(second).equals(expected)

    (first.path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        remove_runs(first.name)
    (first.path / "notes.txt").unlink()
    remove_runs(first.name, second.name)
    assert corrected(nbtrain.finetune(easy(), model=bert, fresh=True, **SHORT)).equals(expected)

    # The corrected rows have copies of the decided ones, which no decision is about.
    assert corrected(nbtrain.finetune(expected, model=bert, **SHORT)).equals(expected)
    other_task = easy().rename(columns={"label": "topic"})
    assert len(nbtrain.finetune(other_task, label="topic", model=bert, **SHORT).corrected) == len(other_task)


def test_a_limit_keeps_every_evaluation_row_of_corrected_data(bert, in_this_process):
    first = nbtrain.finetune(easy(rows=600), model=bert, limit=200, **SHORT)
    rows = first.corrected.drop(index=first.predictions.index[0])
    second = nbtrain.finetune(rows, model=bert, limit=200, **SHORT)
    assert list(second.predictions.index) == list(first.predictions.index[1:])
    assert second.metrics["train_rows"] == first.metrics["train_rows"] + 1


@pytest.mark.wide
def test_chat_marks_follow_the_data_and_outlive_every_run(llama, in_this_process):
    def marks(**more):
        run = nbtrain.rlhf(more.pop("data", REPLIES), model=llama, **SHORT | more)
        return run, run.playground()

    first, chat = marks()
    chat._act("mark", {"id": "a", "turns": ["Hi"], "replies": ["Yes.", "No."], "verdict": "first"})
    second, chat = marks(fresh=True)
    assert chat.preferences["chosen"].tolist() == ["Yes."] and marks(data=REPLIES[1:-1])[1].marks.empty
    assert len(marks(data=pd.concat([REPLIES, REPLIES[5:6]], ignore_index=True))[1].marks) == 1
    shutil.rmtree(
        first.path.parent / review.KEPT
    )  # Only the run's own folder has it, as with a run that was copied in.
    remove_runs(first.name, second.name)
    chat = marks(seed=1)[1]
    assert chat.preferences["chosen"].tolist() == ["Yes."]
    chat._act("unmark", {"id": "a"})
    assert marks(seed=1)[1].marks.empty


def test_a_flag_that_changes_the_weights_makes_another_run(bert, capsys):
    def line(**more):
        return nbtrain.finetune(easy(), model=bert, **SHORT | more).wait()

    narrow, wide = line(precision="bf16"), line(precision="fp32")
    assert (narrow.options["precision"], wide.options["precision"]) == ("bf16", "fp32")
    assert "was not run again" not in (wide.path / "events.jsonl").read_text()
    assert line(precision="bf16", device="cpu", gradient_checkpointing=True, checkpoint_every=9).path == narrow.path
    assert line(precision="fp32", report_to="none").path == wide.path
    assert "--fresh would train it again, with --report-to" in capsys.readouterr().err
    assert nbtrain.finetune(easy(), model=bert, precision="fp32", procs=2, **SHORT).stop().path not in (
        narrow.path,
        wide.path,
    )


def test_a_file_that_a_function_reads_is_part_of_the_line(bert):
    def weighted(truth, prediction):
        with Path("calls.log").open("a") as log:
            log.write("called\n")
        return {"weighted": float(Path("weight.txt").read_text()), "calls": len(Path("calls.log").read_text())}

    def line():
        return nbtrain.finetune(easy(), model=bert, metric=weighted, **SHORT).wait()

    Path("weight.txt").write_text("1")
    first = line()
    Path("weight.txt").write_text("1")
    assert line().path == first.path
    Path("weight.txt").write_text("2")
    assert (first.metrics["weighted"], line().metrics["weighted"]) == (1, 2)
    with pytest.raises(InputError, match=r"weight\.txt has changed"):
        first.resume(max_steps=4)


def test_so_is_one_that_it_names_and_compiled_code_reads(bert):
    folder = Path("tables")

    def weighted(truth, prediction):
        pd.DataFrame({"rows": [time.time()]}).to_parquet("seen.parquet")
        return float(pd.read_parquet(folder / "w.parquet")["w"][0]) + Path("bonus.txt").exists()

    def line(weight):
        pd.DataFrame({"w": [weight]}).to_parquet(folder / "w.parquet")
        return nbtrain.finetune(easy(), model=bert, metric=weighted, **SHORT).wait()

    folder.mkdir()
    first = line(1)
    assert line(1).path == first.path and line(3).metrics["weighted"] == 3 and line(1).path == first.path
    Path("bonus.txt").touch()
    assert line(1).metrics["weighted"] == 2


def test_code_from_elsewhere_is_run_only_once_it_is_trusted(bert, in_this_process, monkeypatch, tmp_path):
    key = "a secret"

    def line():
        return nbtrain.finetune(easy(), model=bert, metric=lambda truth, prediction: len(key), name="theirs", **SHORT)

    run = line()
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (run.path / "inputs", *run.path.glob("inputs/*"))}
    assert modes == {0o700, 0o600} and run.evaluate(easy())["rows"] == 200

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    for action in (lambda: run.evaluate(easy()), lambda: run.resume(max_steps=3)):
        with pytest.raises(InputError, match=r"run\.trust\(\)"):
            action()
    assert len(run.predict(["the soup"])) == 1
    assert main(["trust", "theirs"]) == 0 and run.resume(max_steps=3).evaluate(easy())["rows"] == 200

    stored = run.path / "inputs/metric.pickle"
    stored.write_bytes(b"cpathlib\nPath.touch\n(Vhacked\ntR.")
    with pytest.raises(InputError, match=r"run\.trust\(\)"):
        run.evaluate(easy())
    assert line().evaluate(easy())["rows"] == 200 and not Path("hacked").exists()


def test_a_run_does_not_go_on_over_other_starting_weights(llama, gpt2, in_this_process):
    start = shutil.copytree(llama, "start")
    run = nbtrain.rlhf(REPLIES, model=start, **SHORT)
    shutil.copy(Path(gpt2, "model.safetensors"), start)
    for action in (lambda: run.resume(max_steps=4), lambda: run.generate("Why?", variant="base")):
        with pytest.raises(InputError, match="have changed since this run began"):
            action()


def test_another_split_is_told_by_the_rows_and_not_by_their_name(bert, capsys):
    first = nbtrain.finetune(easy(), model=bert, **SHORT).wait()
    others = easy().assign(text=lambda rows: rows["text"] + " today")
    for rows, is_told in ((others, False), (first.corrected[1:], False), (easy()[50:], True)):
        nbtrain.finetune(rows, model=f"run:{first.name}", **SHORT).stop()
        assert ("another split" in capsys.readouterr().err) == is_told

"""A run's identity covers all that it was trained from, and a run claims only work that it did."""

import importlib
import shutil
from pathlib import Path

import pandas as pd
import psutil
import pytest
import released
import torch
from folders import write
from helpers import easy, last_step, state_of, until, weights
from PIL import Image

import nbtrain
from nbtrain import InputError, RunFailed
from nbtrain.data import samples
from nbtrain.kernels_support.store.event_log import read_events
from nbtrain.widgets.view_model import RunView

ENDLESS = {"max_steps": 10**6, "patience": 0}


def last_steps(run):
    return run.history.groupby("stage")["step"].max().to_dict()


@pytest.mark.wide
def test_a_run_that_waited_for_another_takes_nothing_less_than_its_result(bert, capsys):
    first = nbtrain.finetune(easy(), model=bert, name="a", checkpoint_every=0.1, **ENDLESS)
    second = nbtrain.finetune(easy(), model="run:a", max_steps=1)
    until(lambda: second.status == "queued" and list(first.path.glob("stages/train/checkpoints/step-*")))
    psutil.Process(state_of(first)["workers"][0]).kill()
    with pytest.raises(RunFailed, match="a, which failed before it finished"):
        second.wait()
    assert second.history.empty and not list(first.path.rglob("*.partial"))

    # Asked for now, the checkpoint is what the line means, and it says so. The run is named by its object.
    elsewhere = nbtrain.open_run(shutil.copytree(first.path, "elsewhere/a"))
    third = nbtrain.finetune(easy(), model=elsewhere, max_steps=1).stop()
    assert third.path != second.path and "a did not finish, so this uses" in capsys.readouterr().err
    assert third._folder.record()["inputs"]["model"]["run"] == str(elsewhere.path)

    first.resume(max_steps=last_step(first, may_have_failed=True) + 2)
    assert second.resume().wait().status == "done"
    started_from = weights(second.path / "inputs/model")
    assert all(
        (started_from[name] == array).all() for name, array in weights(first.path / "stages/train/models/model").items()
    )


def test_an_earlier_stage_is_reopened_and_those_after_it_are_redone(gpt2, capsys):
    pairs = samples.make("preferences")[:60]
    run = nbtrain.rlhf(pairs, model=gpt2, stages="sft,dpo", epochs=1, batch_size=8, eval=0.1, wait=True)
    before, actor = last_steps(run), run.path / "stages/dpo/models/actor/model.safetensors"
    old = actor.read_bytes()
    assert before["sft"] < 8
    assert last_steps(run.resume(sft_max_steps=8).wait()) == before | {"sft": 8} and actor.read_bytes() != old

    events = (run.path / "events.jsonl").read_bytes()
    assert run.resume(sft_max_steps=6, sft_lr=1.0).status == "done"
    said = capsys.readouterr().err
    assert "has already trained 8 steps" in said and "sft_lr=1.0 changes nothing" in said
    assert (run.path / "events.jsonl").read_bytes() == events and run._folder.record()["changed"] == {
        "sft_max_steps": 8
    }


@pytest.mark.wide
def test_a_reward_stays_what_it_was_at_launch_and_one_that_hangs_is_pointed_out(gpt2, monkeypatch):
    source = "import os, time\ndef reward(prompts, replies):\n"
    source += "    while os.path.exists('hang'): time.sleep(0.05)\n    return [1.0] * len(replies)\n"
    write("own_reward.py", source)
    write("hang")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("NBTRAIN_STALL_SECONDS", "1")
    monkeypatch.setenv("NBTRAIN_STOP_SECONDS", "0.1")
    reward = importlib.import_module("own_reward").reward
    prompts = pd.DataFrame({"prompt": [f"Say {number}" for number in range(20)]})
    run = nbtrain.rlhf(prompts, model=gpt2, reward=reward, max_steps=1, batch_size=2, max_new_tokens=2, eval=0.1)
    panel = RunView(run._folder)
    assert (
        "--reward may be stuck" in until(lambda: [text for text in panel.header()["warnings"] if "progress" in text])[0]
    )
    until(lambda: 'own_reward.py", line 3 in reward' in run.logs())

    run.stop()
    Path("hang").unlink()
    write("own_reward.py", source.replace("1.0", "2.0"))
    assert run.resume().metrics["reward_after"] == 1
    assert not any("Reload the module" in event.get("text", "") for event in read_events(run.path / "events.jsonl"))


def test_a_caption_project_moves_and_its_images_are_part_of_the_run(resnet, monkeypatch):
    Path("one/images").mkdir(parents=True)
    for number in range(20):
        Image.new("RGB", (16, 16), (12 * number, 0, 0)).save(f"one/images/{number}.bmp")
    captions = {"image": [f"{number}.bmp" for number in range(20)], "caption": ["a dark square", "a red square"] * 10}
    pd.DataFrame(captions).to_csv("one/captions.csv", index=False)
    shutil.copytree(resnet, "one/resnet")
    given = {"encoder": "resnet", "image_size": 32, "embed_size": 4, "hidden_size": 4, "eval": 0.2, "max_steps": 2}
    monkeypatch.chdir("one")
    name = nbtrain.caption("captions.csv", wait=True, **given).name
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("one").rename("two"))
    run = nbtrain.open_run(name)
    assert len(run._call("playground")["examples"]) == 4

    # It has the same name and size. The attempt leaves the run as it was.
    original = Path("images/3.bmp").read_bytes()
    Image.new("RGB", (16, 16), "blue").save("images/3.bmp")
    with pytest.raises(InputError, match=r"two/images, have changed"):
        run.resume(max_steps=4)
    assert run.status == "done" and nbtrain.caption("captions.csv", **given).stop().path != run.path

    Path("images/3.bmp").write_bytes(original)
    assert nbtrain.caption("captions.csv", **given).path == run.path
    assert last_step(run.resume(max_steps=4).wait()) == 4 and run.options["images"] == str(Path("images").absolute())


@pytest.mark.wide
def test_a_copied_project_has_its_own_data_and_its_own_base_model(bert, monkeypatch):
    shutil.copytree(bert, "one/bert")
    monkeypatch.chdir("one")
    easy().to_csv("data.csv", index=False)
    name = nbtrain.finetune("data.csv", model="bert", lora=2, max_steps=2, wait=True).name
    for copy in ("../two", "../three"):
        shutil.copytree(".", copy)
    write("../three/data.csv", "text,label\n")
    monkeypatch.chdir("../three")
    with pytest.raises(InputError, match=r"three/data\.csv has changed"):
        nbtrain.open_run(name).resume(max_steps=4)
    write("../one/data.csv", "text,label\n")
    shutil.rmtree("../one/bert")
    monkeypatch.chdir("../two")
    assert last_step(nbtrain.open_run(name).resume(max_steps=4).wait()) == 4


@pytest.mark.wide
def test_a_run_keeps_to_the_revision_of_its_hub_model(bert, monkeypatch, capsys):
    """The hub is a cache on disk, in which the model's main branch moves on to weights that cannot be read."""
    from huggingface_hub import constants

    def publish(commit):
        write("hub/models--owner--bert/refs/main", commit)
        return shutil.copytree(bert, Path("hub/models--owner--bert/snapshots", commit))

    for name, value in {"HF_HUB_CACHE": str(Path("hub").absolute()), "HF_HUB_OFFLINE": "1"}.items():
        monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("NBTRAIN_SPARE_SECONDS", "0")
    publish("a" * 40)
    given = {"model": "owner/bert", "lora": 2, "max_steps": 2}
    run = nbtrain.finetune(easy(), wait=True, **given)
    assert run._folder.record()["revisions"] == {"owner/bert": "a" * 40}

    write(publish("b" * 40) / "model.safetensors", "other weights")
    assert nbtrain.finetune(easy(), **given).path == run.path
    assert "revision aaaaaaaa, and that model is now at bbbbbbbb" in capsys.readouterr().err
    [adapted] = run.path.glob("stages/train/checkpoints/step-2-*/models/model")
    assert isinstance(run._engine.predictor(str(adapted), "cpu", {}).native(), torch.nn.Module)


def test_a_click_model_goes_on_with_the_split_that_it_had(monkeypatch):
    released.unpack(".")
    monkeypatch.setenv("NBTRAIN_DIR", "done/widedeep")
    clicks = pd.read_csv("clicks.csv").assign(minute=lambda frame: range(len(frame)))
    folder = nbtrain.open_run("clicks-1")._folder
    folder.update_record(options=folder.record()["options"] | {"split_by": "minute"})
    notes = Path("exports/widedeep/nbtrain.json")
    write(notes, notes.read_text().replace("{", '{"split": {"split_by": "minute"},', 1))
    for model in ("run:clicks-1", "exports/widedeep"):
        assert "--split-by minute" in nbtrain.widedeep(clicks, model=model, check=True).choices
    assert nbtrain.widedeep(clicks, model="run:clicks-1").stop().options["split_by"] == "minute"
    assert not nbtrain.widedeep(clicks, model="run:clicks-1", split_by="", check=True).choices
    assert "split at random" in nbtrain.widedeep("clicks.csv", model="run:clicks-1", check=True).warnings[0]

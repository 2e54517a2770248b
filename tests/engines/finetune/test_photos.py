"""Photos in place of texts: folders and tables, copies, the frozen encoder, views and exports."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import transformers
from helpers import largest_difference, until
from in_process import InProcess, finetune
from PIL import Image, ImageOps

import nbtrain
from nbtrain.data.copies import copy_numbers
from nbtrain.data.image_copies import fingerprints, image_families
from nbtrain.data.sources import to_source
from nbtrain.engines.finetune.heads.photos import PhotoHead
from nbtrain.engines.registry import get_engine
from nbtrain.training import review
from nbtrain.training.context import Stopped
from nbtrain.widgets.view_model import RunView

pytestmark = pytest.mark.usefixtures("in_this_process")
COLOURS = ("red", "green", "blue")


def photo(colour, seed):
    """Blotches in which one channel is the strongest."""
    pixels = np.random.default_rng(seed).integers(100, size=(5, 4, 3)) + 140 * (np.arange(3) == COLOURS.index(colour))
    return Image.fromarray(pixels.astype(np.uint8)).resize((96, 120), Image.Resampling.BICUBIC)


def write_photos(folder, count=45, first=0):
    for number in range(first, first + count):
        (path := Path(folder, COLOURS[number % 3], f"{number}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        photo(COLOURS[number % 3], number).save(path)
    return str(folder)


def as_bytes(image, **settings):
    image.save(buffer := io.BytesIO(), "JPEG", **settings)
    return buffer.getvalue()


def checks_of(folder):
    return json.loads(Path(folder, "nbtrain-export.json").read_text())["checks"]


def test_a_folder_for_each_class_trains_and_each_photo_is_encoded_once(dino, monkeypatch):
    write_photos("photos/train"), write_photos("photos/test", 12, 100)
    Path("photos/train/red/broken.jpg").write_text("not an image")
    Path("photos/train/notes.txt").write_text("Taken in May.")
    seen, plain = [], PhotoHead.run
    monkeypatch.setattr(PhotoHead, "run", lambda head, pixels: seen.append(len(pixels)) or plain(head, pixels))
    run = nbtrain.finetune("photos", model=dino)
    assert (run.options["task"], run.options["folds"], run.metrics["best_step"]) == ("classify", 5, 0)
    assert sum(seen) == 45 + 12
    assert run.metrics["accuracy"] > 0.9 and run.metrics["test_accuracy"] > 0.9 and run.metrics["eval_rows"] == 45
    assert "a linear model on 12 x 12 pixels" in run.baselines.index
    assert any("broken.jpg" in note for note in view_of(run).section("data")["notes"])

    new = photo("blue", 999)
    new.save("new.png")
    forms = (new, "new.png", [Path("new.png")], np.asarray(new), pd.DataFrame({"file": ["new.png"], "n": [1]}))
    assert [run.predict(form)["prediction"].tolist() for form in forms] == [["blue"]] * 5
    answers = run.predict("photos/train/red")
    assert set(answers["prediction"].dropna()) == {"red"} and answers["error"].count() == 1
    assert run.evaluate("photos/test")["accuracy"] == run.metrics["test_accuracy"]
    assert run.embed("photos/test").shape == (12, 96)


def view_of(run):
    view = RunView(run._folder)
    view.refresh()
    return view


@pytest.mark.matrix("transformers")
@pytest.mark.parametrize("format", ["transformers", "onnx"])
def test_an_export_answers_as_the_run_does(dino, format):
    run = nbtrain.finetune(write_photos("photos"), model=dino, eval=0.3)
    [check] = checks_of(run.export("out", format=format))
    assert check["same"] == check["rows"] > 10 and check["export"] == check["run"]
    ours, theirs = (model.predict("photos/red")["p_red"] for model in (run, nbtrain.open_model("out")))
    assert theirs.to_numpy() == pytest.approx(ours.to_numpy(), abs=1e-4)
    if format == "transformers":
        [first, *_] = transformers.pipeline("image-classification", "out")("photos/red/0.jpg")
        assert (first["label"], first["score"]) == ("red", pytest.approx(ours[0], abs=1e-3))


def test_copies_are_found_whatever_was_done_to_them_and_other_photos_are_not():
    originals = [photo("red", seed) for seed in range(40)]
    changes = (ImageOps.mirror, lambda one: one.resize((60, 75)), lambda one: one.rotate(90, expand=True))
    copies = [as_bytes(change(one), quality=60) for change in changes for one in originals]
    numbers = copy_numbers(fingerprints([*map(as_bytes, originals), *copies]), near=image_families).reshape(4, -1)
    assert (numbers == numbers[0]).all() and len(set(numbers[0])) == 40


def test_copies_stay_on_one_side_and_out_of_training_if_they_are_tested(dino):
    rows = pd.DataFrame(
        [(photo(COLOURS[n % 3], n), COLOURS[n % 3], n) for n in range(30)], columns=["pic", "label", "n"]
    )
    smaller = rows.assign(pic=[as_bytes(one.resize((64, 80))) for one in rows["pic"]])
    run = nbtrain.finetune(pd.concat([rows, smaller], ignore_index=True), model=dino, test=smaller[:3], label="label")
    folds = run.predictions["fold"]
    assert len(folds) == 54 and (folds.groupby(folds.index % 30).nunique() == 1).all()


@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_a_table_names_the_photos_for_several_labels_or_a_number(dino, task):
    files = sorted(Path(write_photos("set/pictures", 60)).glob("*/*"))
    labels = (
        {"red": "warm|bright", "green": "bright", "blue": "cold"}
        if task == "multilabel"
        else {"red": 100.5, "green": 200.5, "blue": 300.5}
    )
    table = pd.DataFrame({"file": [f"{one.parent.name}/{one.name}" for one in files]})
    table.assign(target=[labels[one.parent.name] for one in files]).to_csv("set/labels.csv", index=False)
    run = nbtrain.finetune("set", model=dino)
    assert run.options["task"] == task
    assert run.metrics["f1"] > 0.9 if task == "multilabel" else run.metrics["rmse"] < 30
    [answer] = run.predict(photo("red", 999))["prediction"]
    assert answer == (["bright", "warm"] if task == "multilabel" else pytest.approx(100, abs=40))
    assert len(run.predict("set/labels.csv").dropna()) == 60
    [check] = checks_of(run.export("out"))
    assert check["same"] == check["rows"]


def test_tuning_learns_and_resumes_exactly(dino):
    given = {"data": write_photos("photos"), "model": dino, "from_scratch": True, "epochs": 6, "batch_size": 8}
    whole, broken = (
        InProcess("finetune", given | {"eval": 0.3}, "whole").train(),
        InProcess("finetune", given | {"eval": 0.3}),
    )
    with pytest.raises(Stopped):
        broken.train(stop_at=5)
    assert whole.metrics["accuracy"] > 0.9 > whole.curve("accuracy")[0]
    assert largest_difference(broken.train().model(), whole.model()) < 1e-6


def test_a_timm_model_is_tuned_from_its_fitted_head(resnet):
    done = finetune(write_photos("photos"), model=resnet, max_steps=2, eval=0.3)
    assert done.curve("accuracy")[0] > 0.9 and 2 in done.curve("accuracy")
    assert done.predict("photos/blue")["prediction"].eq("blue").mean() > 0.9


def test_views_show_thumbnails_and_a_decision_follows_its_photo(dino, monkeypatch, tmp_path):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    shutil.move(f"{write_photos('photos')}/red/0.jpg", "photos/blue/0.jpg")
    run = nbtrain.finetune("photos", model=dino)
    view = view_of(run)
    suspect = view.section("review")["rows"][0]
    assert (suspect["texts"], suspect["suggestion"]) == (["blue/0.jpg"], "red")
    worst = view.section("samples")["frames"][0]["tables"][1]["rows"][0][1]["image"]
    points = next(iter(view.section("embeddings")["points"].values()))
    setup = run._model(False, None).call("playground")
    assert all(
        one.startswith("data:image/") for one in (suspect["image"], worst, *points["images"], *setup["examples"])
    )
    [shown] = get_engine("finetune").predictor(run._model(False, None).model, "cpu", {}).play([suspect["image"]], {})
    assert shown["result"]["headline"].startswith("red")
    review.decide(run.path, {"position": suspect["position"], "action": "relabel", "label": "red"})
    assert nbtrain.finetune(run.corrected, model=dino).suspects.empty

    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(shutil.move("project", "moved"))
    assert nbtrain.finetune("photos", model=dino).path.name == run.path.name
    assert checks_of(nbtrain.finetune("photos", model=dino).export("out"))[0]["rows"] == 45
    assert nbtrain.finetune("photos", model=dino, seed=1).suspects["decision"].tolist() == ["relabel"]
    photo("green", 77).save("photos/green/1.jpg")
    assert nbtrain.finetune("photos", model=dino).path.name != run.path.name


def test_photos_are_labelled_with_guesses(dino):
    Path("loose").mkdir()
    for number in range(30):
        photo(COLOURS[number % 3], number).save(f"loose/{number}.png")
    labelling = nbtrain.label("loose", model=dino)
    assert labelling.view()["rows"][0]["image"].startswith("data:image/")

    def colours(rows):
        return [COLOURS[int(Path(name).stem) % 3] for name in rows["image"]]

    first = labelling.next(12)
    for index, colour in zip(first.index, colours(first), strict=True):
        labelling.set(index, colour)
    rest = labelling.next(18)
    assert np.mean(rest["guess"] == colours(rest)) > 0.9
    until(lambda: labelling._fitting.done())
    assert len(nbtrain.label(shutil.move("loose", "renamed"), model=dino).labelled) == 12


@pytest.mark.parametrize(
    ("files", "labels", "splits"),
    [
        (
            ["archive/pets/cat/1.jpg", "archive/pets/dog/old/2.JPG", "archive/pets/dog/3.png"],
            ["cat", "dog", "dog"],
            None,
        ),
        (["car/1.jpg", "train/2.jpg", "unsorted/3.jpg"], ["car", "train", None], None),
        (
            ["train/cat/1.jpg", "valid/cat/2.jpg", "zz test/3.jpg"],
            ["cat", "cat", None],
            ["train", "validation", "test"],
        ),
    ],
)
def test_folders_give_labels_and_splits(files, labels, splits):
    for name in [*files, "__MACOSX/cat/._1.jpg", ".hidden/4.jpg"]:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).touch()
    frame = to_source("set").frame.replace({np.nan: None})
    assert frame["label"].tolist() == labels and (frame["split"].tolist() if "split" in frame else None) == splits


def test_photos_without_labels_or_with_a_text_task_are_explained(dino):
    write_photos("photos", 9)
    with pytest.raises(nbtrain.InputError, match="%label"):
        finetune("photos/red", model=dino)
    with pytest.raises(nbtrain.InputError, match="Images take --task classify"):
        finetune("photos", task="ner")
    with pytest.raises(nbtrain.InputError, match="has no classes"):
        nbtrain.open_model(dino).predict("photos")


def test_a_new_photo_is_not_taken_for_a_training_photo_of_its_name(dino):
    run = nbtrain.finetune(write_photos("photos"), model=dino)
    asked = pd.DataFrame({"image": ["red/0.jpg"]})
    assert run.predict(asked)["prediction"].tolist() == ["red"]
    Path("batch/red").mkdir(parents=True)
    photo("blue", 99).save("batch/red/0.jpg")
    with pytest.raises(nbtrain.InputError, match="Give whole paths"):
        run.predict(asked)
    view = RunView(run._folder)
    view.refresh()
    shown = view.section("embeddings")
    assert len(shown["points"][shown["frames"][-1]["points"]]["texts"]) == 45

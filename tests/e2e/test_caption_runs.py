import io
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import vision_models
from in_process import InProcess
from inputs import SCENES, quick_caption
from PIL import Image
from pycocotools.coco import COCO

import nbtrain


@pytest.mark.wide
def test_a_run_on_two_ranks_and_its_export(resnet):
    Path("images").mkdir()
    for row in range(30):
        Image.open(io.BytesIO(SCENES["image"][row])).save(f"images/{row:02}.png")
    images = [{"id": 500 + row, "file_name": f"{row:02}.png"} for row in range(30)]
    notes = [{"id": row, "image_id": 500 + row, "caption": SCENES["caption"][row][0]} for row in range(30)]
    Path("c.json").write_text(json.dumps({"images": images, "annotations": notes}))
    given = quick_caption(resnet, data="c.json", eval=0.3, test="c.json", dropout=0, trainer_arg="optim=sgd", lr=0.5)
    run = nbtrain.caption(**given | {"batch_size": 4}, procs=2)
    alone = InProcess("caption", given).train()
    assert run.metrics["loss"] == pytest.approx(alone.metrics["loss"], rel=2e-3)
    assert run.metrics["test_cider"] == run.evaluate("c.json")["cider"]
    assert nbtrain.caption(**given | {"batch_size": 4}, procs=2).path == run.path

    results = COCO("c.json").loadRes(str(run.write_coco_results("results.json")))
    assert sorted(results.getImgIds()) == sorted(run.predictions["image_id"])
    Path("unlabelled.json").write_text(json.dumps({"info": {}, "licenses": [{"id": 1}], "images": images[:3]}))
    assert [row["image_id"] for row in json.loads(run.write_coco_results("r.json", "unlabelled.json").read_text())] == [
        500,
        501,
        502,
    ]
    ours = run.predict(["images/00.png", "nowhere.png", Path("images/01.png")])
    assert ours["prediction"].notna().tolist() == [True, False, True] and ours["error"][1] == "The image is missing."
    shutil.move(run.export("out"), "elsewhere")
    shutil.rmtree("nbtrain_runs")
    assert (
        nbtrain.open_model("elsewhere").predict(["images"])["prediction"][:2].tolist()
        == ours["prediction"].dropna().tolist()
    )
    further = InProcess(
        "caption", {"data": "c.json", "eval": 0.3, "model": "elsewhere", "max_steps": 1}, "further"
    ).train()
    assert further.curve("loss")[0] == pytest.approx(alone.metrics["loss"], rel=2e-3)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "given", "formats"),
    [
        ("smolvlm", {"lora": 8, "image_size": 48, "prompt_column": "ask"}, ["transformers", "adapter"]),
        ("blip", {"prompt": "what is it"}, ["transformers"]),
        ("git", {}, ["transformers"]),
    ],
)
def test_a_pretrained_model_exports_to_plain_transformers(family, given, formats, tmp_path):
    model = vision_models.saved(getattr(vision_models, family), tmp_path / family)
    for number in range(30):
        Image.new("RGB", (40 + number, 50), ("red", "blue")[number % 2]).save(f"{number}.png")
    data = pd.DataFrame({"image": [f"{n}.png" for n in range(30)], "caption": ["A red square.", "A blue square."] * 15})
    asks = {"ask": "What is it?"} if "prompt_column" in given else {}
    run = nbtrain.caption(
        data.assign(**asks), test=data[:6].assign(**asks), model=model, lr=1e-2, max_steps=60, eval_every=60, **given
    )
    inputs = data[["image"]][:2].assign(**asks)
    said = run.predict(inputs)["prediction"]
    assert said.str.lower().tolist() == ["a red square.", "a blue square."] and run.metrics["test_bleu1"] == 1
    assert (run.predict(inputs, variant="base")["prediction"] != said).all()
    for format in formats:
        folder = run.export(format, format=format)
        [check] = json.loads((folder / "nbtrain-export.json").read_text())["checks"]
        assert check["runtime"] == "transformers" and check["same"] == check["rows"] == 3
        assert nbtrain.open_model(folder).predict(inputs)["prediction"].equals(said)

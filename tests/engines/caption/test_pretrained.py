import base64
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import vision_models
from helpers import largest_difference, weights
from in_process import InProcess
from PIL import Image

import nbtrain
from nbtrain.data import samples
from nbtrain.data.findings import Findings
from nbtrain.engines.caption.vlm.processor import FrozenVision
from nbtrain.training.context import Stopped

COLOURS = {"Red": (1, 0, 0), "Green": (0, 1, 0), "Blue": (0, 0, 1)}


def square(colour, level, size=(40, 56)):
    buffer = io.BytesIO()
    Image.new("RGB", size, tuple(level * share for share in COLOURS[colour])).save(buffer, "PNG")
    return buffer.getvalue()


def captioned():
    rows = [(square(colour, 200 + n), [f"A {colour} square."] * 2) for n in range(12) for colour in COLOURS]
    return pd.DataFrame(rows, columns=["image", "caption"])


def asked():
    rows = [
        (square(colour, level), question, answer)
        for level in (*range(60, 68), *range(240, 248))
        for colour in COLOURS
        for question, answer in (("What colour is it?", colour), ("Which shade?", "Dark" if level < 99 else "Light"))
    ]
    return pd.DataFrame(rows, columns=["image", "question", "answer"])


def tuned(family, tmp_path, folder="work", dtype=torch.float32, **given):
    model = vision_models.saved(getattr(vision_models, family), tmp_path / family, dtype)
    usual = {"data": captioned(), "eval": 0.3, "model": model, "lr": 5e-3, "max_steps": 80, "eval_every": 40}
    return InProcess("caption", usual | given, folder)


@pytest.mark.matrix("git-given8")
@pytest.mark.parametrize(
    ("family", "given"),
    [
        ("smolvlm", {"image_size": 48}),
        ("smolvlm", {"quantize": "4bit", "lr": 1e-2, "dtype": torch.bfloat16}),
        ("llava", {"lora": 8, "lr": 1e-2, "prompt": "What is it?"}),
        ("qwen", {"image_size": 32}),
        ("gemma3", {}),
        ("gemma3", {"lora": 8, "lr": 1e-2, "dtype": torch.bfloat16}),
        ("blip", {"prompt": "what is it"}),
        ("blip", {"lora": 8, "lr": 2e-2, "dtype": torch.bfloat16}),
        ("git", {}),
    ],
)
def test_each_family_learns_to_say_what_it_sees(family, given, tmp_path):
    run = tuned(family, tmp_path, **given).train()
    new = [square(colour, 230, (70, 33)) for colour in COLOURS]
    said = run.predict(new)
    expected = [f"A {colour} square." for colour in COLOURS]
    assert said["prediction"].tolist() == (
        [text.lower() for text in expected] if family in ("blip", "git") else expected
    )
    assert run.metrics["cider"] > 2 * run.metrics["cider_before"] and not run.said("warning")
    assert said["score"].between(0, 1).all()

    [update] = run.predictor().play(["," + base64.b64encode(new[0]).decode()], {})
    looks = update["looks"]
    assert " ".join(looks["queries"]) == update["caption"] and looks["shape"][2:] == [3, np.prod(looks["grid"])]


def test_the_vision_tower_sees_each_image_once_and_stays_as_it_was(tmp_path, monkeypatch):
    seen, usual = [], FrozenVision._run
    monkeypatch.setattr(FrozenVision, "_run", lambda self, images: seen.extend(images) or usual(self, images))
    run = tuned("smolvlm", tmp_path, max_steps=20, eval_every=10).train()
    assert len(seen) == 36 + 1  # And the probe.
    tuned("smolvlm", tmp_path, max_steps=2, lr=1e-3).train()
    assert len(seen) == 36 + 2
    before, after = weights(tmp_path / "smolvlm"), weights(run.model())
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed and not any("vision" in name or "connector" in name for name in changed)


def test_test_images_are_encoded_once_for_all_runs(tmp_path, monkeypatch):
    seen, usual = [], FrozenVision._run
    monkeypatch.setattr(FrozenVision, "_run", lambda self, images: seen.extend(images) or usual(self, images))
    rows = [(square(colour, 150 + n), [f"A {colour} square."]) for n in range(4) for colour in COLOURS]
    test = pd.DataFrame([*rows[:5], (b"not an image", ["Nothing."]), *rows[5:]], columns=["image", "caption"])
    run = tuned("smolvlm", tmp_path, test=test[::2]).train()
    predictor, counts = run.predictor(), []
    captioned = test.rename(columns={"caption": "captions"})
    expected = predictor.evaluate_rows(captioned, "test", Findings(), None).predictions
    assert expected["prediction"].nunique() == 3
    [cache] = {path.parent for path in Path().rglob("features")}
    for _ in range(2):
        seen.clear()
        assert predictor.evaluate_rows(captioned, "test", Findings(), cache).predictions.equals(expected)
        counts.append(len(seen))
    assert counts == [5 + 1, 0]  # Those that the test stage had not seen, and the probe.


def test_captions_that_share_their_image_score_as_they_do_apart(tmp_path):
    captioner = tuned("smolvlm", tmp_path, max_steps=2).train().predictor()._model
    features = torch.stack(next(captioner.encoded([square("Red", 255), square("Blue", 90)])))
    captions = [captioner.prompter.caption_ids(text) for text in ("A Red square.", "A Red", "Dark.", "A Red square.")]
    arguments = features, [1, 1, 0, 0], ["Which shade?", "Which shade?", "What colour is it?", "Which shade?"], captions
    apart, tokens = captioner.log_probabilities(*arguments), captioner.batch(*arguments)["input_ids"].numel()
    captioner.shares_images = True
    assert torch.allclose(captioner.log_probabilities(*arguments), apart, atol=1e-5)
    assert captioner.batch(*arguments)["input_ids"].numel() < 0.7 * tokens


def test_a_column_of_questions_gives_question_answering(tmp_path):
    run = tuned("smolvlm", tmp_path, data=asked(), max_steps=200, eval_every=100, batch_size=8).train()
    assert "--prompt-column question" in run.findings.choices and not run.findings.unused
    assert run.options.best_by == "exact_match" and run.metrics["exact_match"] == 1 > run.metrics["exact_match_before"]
    assert run.metrics["train_images"] + run.metrics["eval_rows"] / 2 == 48  # No image is on both sides.
    table = pd.DataFrame({"image": [square("Green", 70)] * 2, "Question": ["Which shade?", "What colour is it?"]})
    assert run.predict(table)["prediction"].tolist() == ["Dark", "Green"]
    assert run.predict([square("Blue", 250)], prompt="Which shade?")["prediction"].tolist() == ["Light"]
    assert run.predictor().evaluate(run.engine.labelled(asked()))["exact_match"] == 1
    with pytest.raises(nbtrain.InputError, match="column question"):
        run.predict([square("Blue", 250)])


def test_a_conversation_gives_its_first_question_and_reply(tmp_path):
    Image.new("RGB", (20, 20)).save("a.png"), Image.new("RGB", (21, 20)).save("b.png")
    turns = [{"from": "human", "value": "<image>\nWhich shade?"}, {"from": "gpt", "value": "Dark"}]
    (tmp_path / "llava.json").write_text(json.dumps([{"image": f"{n}.png", "conversations": turns} for n in "ab"]))
    model = vision_models.saved(vision_models.llava, tmp_path / "model")
    report = nbtrain.caption("llava.json", model=model, check=True)
    assert report.examples[0].endswith(".png Which shade? → ⟦Dark⟧")


def test_a_stopped_run_resumes_to_the_same_adapter(tmp_path):
    given = {"lora": 4, "max_steps": 8, "eval_every": 4}
    whole, broken = tuned("smolvlm", tmp_path, "whole", **given).train(), tuned("smolvlm", tmp_path, "broken", **given)
    with pytest.raises(Stopped):
        broken.train(stop_at=3)
    first, second = (weights(run.model() / "adapter") for run in (whole, broken.train()))
    assert all(np.array_equal(first[name], second[name]) for name in first) and first


def test_training_goes_on_from_a_tuned_model_with_its_prompt(tmp_path):
    first = tuned("smolvlm", tmp_path, "first/run", prompt="What is it?", image_size=48).train()
    second = tuned("smolvlm", tmp_path, "second/run", model=str(first.model()), max_steps=1, lr=1e-9).train()
    assert second.metrics["cider_before"] == first.metrics["cider"]
    assert (
        second.predictor()._model.prompt == "What is it?" and largest_difference(first.model(), second.model()) < 1e-6
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"augment": True}, "--augment is for nbtrain's own decoders"),
        ({"model": None, "decoder": "lstm", "lora": 4}, "--lora needs a pretrained model"),
        ({"image_size": 40}, "multiple of 16"),
        ({"data": asked().assign(prompt="x")}, "Say which holds the prompts"),
        ({"data": asked().replace({"Which shade?": None})}, "has no question in the rows"),
    ],
)
def test_what_cannot_work_is_refused(given, message, tmp_path):
    with pytest.raises(nbtrain.InputError, match=message):
        tuned("smolvlm", tmp_path, **given).train()


def test_questions_for_a_decoder_that_cannot_read_them_are_pointed_out():
    frame = samples.make("scenes")[["image"]][:30].assign(question="How many?", answer="Two shapes")
    assert "does not read question" in repr(nbtrain.caption(frame, text="answer", decoder="lstm", check=True))


def test_the_default_is_pretrained_where_there_is_time_or_a_question():
    def is_pretrained(frame, **given):
        return "--lora 16" in nbtrain.caption(frame, check=True, **given).choices

    scenes = samples.make("scenes")[:60]
    assert is_pretrained(scenes) and not is_pretrained(scenes, max_time=1)
    assert is_pretrained(scenes.assign(question="What is there?"), max_time=1)


def test_a_size_below_the_models_own_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setitem(vision_models._VISION, "image_size", 48)
    run = tuned("smolvlm", tmp_path, image_size=32, max_steps=1).train()
    assert "learned to see at 48 pixels" in run.said("warning")

import base64
import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
from helpers import largest_difference, weights
from in_process import InProcess
from inputs import SCENES, quick_caption
from PIL import Image

import nbtrain
from nbtrain.engines.caption.decoders import DECODERS
from nbtrain.engines.caption.lstm.captioner import caption_decoding, search
from nbtrain.training.context import Stopped

SHAPES = {"circle", "square", "triangle", "cross"}


@pytest.mark.wide
def test_captions_name_the_shapes_and_attention_finds_them():
    given = {
        "data": SCENES[:580],
        "eval": SCENES[580:620],
        "encoder": "resnet18",
        "image_size": 160,
        "embed_size": 32,
        "hidden_size": 128,
    }
    run = InProcess("caption", given | {"dropout": 0.1, "lr": 4e-3, "max_steps": 500, "eval_every": 125}).train()
    predictor, named, on_shape, by_chance = run.predictor(), [], [], []
    for image, boxes in zip(SCENES["image"][620:], SCENES["boxes"][620:], strict=True):
        [update] = predictor.play(["," + base64.b64encode(image).decode()], {"num_beams": 3})
        words, looks = update["caption"].split(), update["looks"]
        named.append(SHAPES & set(words) == {box[0] for box in boxes})
        attention = (np.frombuffer(base64.b64decode(looks["weights"]), np.uint8).reshape(len(words), 5, 5) / 255) ** 2
        for shape, left, top, right, bottom in (box for box in boxes if box[0] in words):
            inside = np.zeros((160, 160))
            inside[top:bottom, left:right] = 1
            touched = inside.reshape(5, 32, 5, 32).mean(axis=(1, 3)) > 0.1
            on_shape.append(attention[words.index(shape)][touched].sum())
            by_chance.append(touched.mean())
    assert np.mean(named) > 0.85
    assert np.mean(on_shape) > 1.5 * np.mean(by_chance)
    assert run.metrics["cider"] > 3 * run.metrics["baseline_cider"] and not run.said("warning")


class Bag(torch.nn.Module):
    def __init__(self, feature_size, vocab_size, embed_size, hidden_size):
        super().__init__()
        self.image, self.words = torch.nn.Linear(feature_size, hidden_size), torch.nn.Embedding(vocab_size, hidden_size)
        self.output = torch.nn.Linear(hidden_size, vocab_size)

    def start(self, features):
        return (self.image(features.mean(1)),)

    def step(self, words, state):
        return self.output((state[0] + self.words(words)).tanh()), state


@pytest.mark.parametrize("decoder", ["lstm", Bag])
def test_other_decoders_learn_chinese(resnet, decoder):
    colours = {"red": "一个红色的方块。", "blue": "一个蓝色的方块。"}
    rows = [(Image.new("RGB", (50 + row, 50), colour), text) for row in range(20) for colour, text in colours.items()]
    run = InProcess(
        "caption",
        quick_caption(
            resnet,
            data=rows,
            eval=0.2,
            decoder=decoder,
            max_steps=200,
            eval_every=100,
            lr=2e-2,
            dropout=0,
            best_by="loss",
        ),
    ).train()
    predictor = run.engine.predictor(str(run.model()), "cpu", {"trust_remote_code": True})
    inputs = run.engine.inputs([Image.new("RGB", (9, 9), "blue"), np.full((9, 9, 3), (255, 0, 0), np.uint8)])
    assert predictor.predict(inputs)["prediction"].tolist() == ["一个蓝色的方块", "一个红色的方块"]
    if decoder is Bag:
        with pytest.raises(nbtrain.InputError, match="--trust-remote-code"):
            run.predictor()


def test_a_faulty_decoder_is_explained(resnet):
    class Wrong(Bag):
        def step(self, words, state):
            return state[0], state

    with pytest.raises(nbtrain.InputError, match=r"Wrong failed its trial.*logits of shape \(2, 16\)"):
        InProcess("caption", quick_caption(resnet, decoder=Wrong)).train()


@pytest.mark.parametrize("name", DECODERS)
def test_stepping_equals_the_training_pass(name):
    decoder, features, words = DECODERS[name](6, 9, 4, 8).eval(), torch.randn(3, 5, 6), torch.randint(9, (3, 4))
    whole, state = decoder(features, words), decoder.start(features)
    for place in range(4):
        logits, state = decoder.step(words[:, place], state)[:2]
        assert torch.allclose(logits, (whole[0] if name == "attention" else whole)[:, place], atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("penalty", [0.0, 1.5])
def test_a_wide_beam_finds_the_best_caption(penalty):
    torch.manual_seed(0)
    decoder, features = DECODERS["attention"](6, 6, 4, 8).eval(), torch.randn(5, 4, 6)
    for weight in decoder.parameters():
        weight.mul_(4)

    def merit(image, words):
        log_p = decoder(features[image, None], torch.tensor([[0, *words]]))[0][0].log_softmax(-1)
        return log_p[range(len(words) + 1), [*words, 1]].sum() / (len(words) + 1) ** penalty

    every = [list(words) for length in (1, 2, 3) for words in itertools.product((3, 4, 5), repeat=length)]
    found = search(decoder, features, caption_decoding({"length_penalty": penalty}, 200, 4))
    assert [words for words, _ in found] == [max(every, key=lambda words: merit(image, words)) for image in range(5)]


@torch.no_grad()
@pytest.mark.parametrize(
    "decoding", [{}, {"num_beams": 3}, {"do_sample": True, "top_k": 2}, {"no_repeat_ngram_size": 1}]
)
def test_a_decoder_that_loves_unk_and_never_ends_still_writes(decoding):
    decoder = DECODERS["lstm"](6, 6, 4, 8).eval()
    decoder.output[1].bias.copy_(torch.tensor([9, -torch.inf, 20, 0, 0, 0]))
    for words, _ in search(decoder, torch.randn(3, 1, 6), caption_decoding(decoding, 1, 7)):
        assert len(words) == (3 if "no_repeat_ngram_size" in decoding else 7) and set(words) <= {3, 4, 5}


@pytest.mark.parametrize("changes", [{}, {"augment": True, "tune_encoder": True}])
def test_resuming_changes_nothing(resnet, changes):
    given = quick_caption(resnet, best_by="loss", **changes)
    broken = InProcess("caption", given, "broken")
    with pytest.raises(Stopped):
        broken.train(stop_at=5)
    whole = InProcess("caption", given, "whole").train()
    assert largest_difference(broken.train().model(), whole.model()) == 0
    before, after = weights(resnet), weights(whole.model())
    assert np.array_equal(before["bn1.running_mean"], after["bn1.running_mean"])
    moved = np.abs(before["bn1.bias"] - after["bn1.bias"]).max()
    assert 0 < moved < 8 * 1e-4 if changes else moved == 0
    assert Path("whole/cache/features").exists() != bool(changes)


def test_the_cache_is_shared_survives_a_torn_write_and_skips_broken_images(resnet):
    data = SCENES[:40].copy()
    data.loc[3, "image"] = b"not an image"
    first = InProcess("caption", quick_caption(resnet, data=data)).train()
    assert "skipped 1 broken image: row 3" in first.said("warning") and first.metrics["train_images"] == 39
    [rows] = Path("work/cache/features").glob("*/rows")
    rows.write_bytes(rows.read_bytes()[:-5])
    shutil.rmtree("work/train")
    second = InProcess("caption", quick_caption(resnet, data=data)).train()
    assert "Encoding 1 of 12 images" in second.said("note")
    assert second.metrics["loss"] == pytest.approx(first.metrics["loss"], rel=1e-3)


def test_one_caption_for_every_image_is_called_a_collapse(resnet):
    blank = SCENES[:52].assign(image=[Image.new("RGB", (40 + row, 40)) for row in range(52)])
    assert "collapsed: 12 of 12" in InProcess(
        "caption", quick_caption(resnet, data=blank[:40], eval=blank[40:])
    ).train().said("warning")


def test_evaluating_and_predicting_use_the_runs_columns(resnet):
    table = SCENES[:40].assign(other=b"no image", caption="wrong", wanted=SCENES["caption"][:40])
    run = InProcess("caption", quick_caption(resnet, data=table, eval=0.3, image="image", text="wanted")).train()
    predictor = run.engine.predictor(str(run.model()), "cpu", vars(run.options))
    assert predictor.evaluation(run.engine.labelled(table)).predictions["truth"].tolist() == table["wanted"].tolist()
    assert predictor.predict(run.engine.inputs(table[5:8]))["prediction"].dropna().index.tolist() == [5, 6, 7]


def test_a_vision_transformer_at_another_size(tmp_path):
    run = InProcess("caption", quick_caption(tiny_models.timm_model(tmp_path, "test_vit"))).train()
    assert run.views("attention")[-1]["examples"][0]["grid"] == [4, 4]
    assert run.predictor().embed(run.engine.inputs(SCENES[:2])).shape == (2, 64)


@pytest.mark.real_data
def test_coco_mini_trains_as_it_is(resnet, public_data):
    files = {
        name: public_data / f"caption/coco_mini/annotations/captions_{split}2017.json"
        for name, split in (("data", "train"), ("eval", "val"))
    }
    run = InProcess("caption", quick_caption(resnet, **files, max_steps=40, eval_every=40, lr=1e-2)).train()
    assert run.curve("loss")[40] < run.curve("loss")[0] - 0.5

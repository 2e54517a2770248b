"""Reading captions and images, and scoring."""

import io
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import nbtrain
from nbtrain.core.options import convert_given, declared
from nbtrain.data.findings import Findings
from nbtrain.data.images import BadImage, load_image
from nbtrain.engines.caption.data import prepare
from nbtrain.engines.caption.engine import ENGINE
from nbtrain.engines.caption.metrics import Scorer
from nbtrain.engines.caption.words import Vocabulary, join_words, split_words

NAMES = [f"img {number}.jpg" for number in range(20)]
CAPTIONS = {name: [f'A café, "number" {number}.', f"The same thing #{number}"] for number, name in enumerate(NAMES)}
ROWS = [(name, text) for name, texts in CAPTIONS.items() for text in texts]


def draw(folder, names=NAMES):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number, name in enumerate(names):
        Image.new("RGB", (40, 30), (number * 12, 0, 0)).save(Path(folder, name))


def split_of(data, **given):
    options = ENGINE.options(**convert_given(declared(ENGINE.options), {"data": data, "vocab_threshold": 1, **given}))
    return prepare(ENGINE.check(options, thorough=False)[0], Findings())


def read(data, **given):
    split = split_of(data, **given)
    assert not set(split.train["image"]) & set(split.eval["image"])
    whole = pd.concat([split.train, split.eval])
    assert all(Path(path).is_file() for path in whole["image"])
    return {Path(path).name: captions for path, captions in zip(whole["image"], whole["captions"], strict=True)}


def coco(names=NAMES):
    images = [{"id": 100 + NAMES.index(name), "file_name": name} for name in names]
    notes = [{"image_id": image["id"], "caption": text} for image in images for text in CAPTIONS[image["file_name"]]]
    return json.dumps({"images": images, "annotations": notes})


def test_coco_finds_each_splits_folder():
    Path("coco/annotations").mkdir(parents=True)
    for split, names in (("train", NAMES[:15]), ("val", NAMES[15:])):
        draw(f"coco/{split}2017", names)
        Path(f"coco/annotations/captions_{split}2017.json").write_text(coco(names).replace("}]", "},]"), "utf-16")
    files = {"data": "coco/annotations/captions_train2017.json", "eval": "coco/annotations/captions_val2017.json"}
    assert read(**files) == read(**files, images="coco") == CAPTIONS
    assert split_of(**files).eval["image_id"].tolist() == list(range(115, 120))


def test_flickr_tokens_and_split_lists():
    draw("f/Flicker8k_Dataset")
    Path("f/text").mkdir()
    Path("f/text/Flickr8k.token.txt").write_text(
        "".join(f"{name}#{n % 2}\t{text}\r\n" for n, (name, text) in enumerate(ROWS))
    )
    Path("f/text/Flickr8k.lemma.token.txt").write_text(f"{NAMES[0]}#0\twrong")
    Path("f/text/train.txt").write_text("\n".join(NAMES[:15]))
    Path("f/text/dev.txt").write_text("\n".join(NAMES[15:]))
    pd.DataFrame([(f"{name[4:]}#0", text) for name, text in ROWS]).to_csv(
        "resaved.txt", sep=";", header=False, index=False
    )
    draw("short", [name[4:] for name in NAMES])
    assert read("resaved.txt") == {name[4:]: texts for name, texts in CAPTIONS.items()}
    assert read("f/text/Flickr8k.token.txt") == read("f/text/train.txt", eval="f/text/dev.txt") == CAPTIONS
    assert len(split_of("f/text/Flickr8k.token.txt", eval="f/text/dev.txt").train) == 15


def test_karpathy_brings_its_own_splits():
    draw("val2014")
    splits = ["train"] * 10 + ["restval"] * 3 + ["val"] * 4 + ["test"] * 3
    images = [
        {
            "filepath": "val2014",
            "filename": name,
            "split": split,
            "sentences": [{"raw": text} for text in CAPTIONS[name]],
        }
        for name, split in zip(NAMES, splits, strict=True)
    ]
    Path("dataset.json").write_text(json.dumps({"images": images}))
    split = split_of("dataset.json")
    assert (len(split.train), len(split.eval)) == (13, 4)


def test_tables_and_folders():
    draw("set/Images")
    frame = pd.DataFrame(ROWS, columns=["File ", "Caption"])
    frame.to_csv("set/captions.txt", index=False, encoding="cp1252")
    frame.assign(**{"File ": "C:\\photos\\" + frame["File "]}).to_excel("moved.xlsx", index=False)
    assert read("set/captions.txt") == read("set") == read("moved.xlsx") == read(frame) == CAPTIONS
    assert read([(Path("set/Images", name), texts) for name, texts in CAPTIONS.items()]) == CAPTIONS
    draw("side")
    draw("meta/a")
    for name, texts in CAPTIONS.items():
        Path("side", name).with_suffix(".txt").write_text("\n\n".join(texts))
    Path("meta/a/metadata.jsonl").write_text(
        "\n".join(json.dumps({"file_name": name, "text": text}) for name, text in ROWS)
    )
    assert read("side") == read("meta") == CAPTIONS


def test_missing_and_broken_images():
    draw("images", NAMES[1:])
    Path("images", NAMES[1]).write_bytes(Path("images", NAMES[2]).read_bytes()[:300])
    Path("c.json").write_text(coco())
    report = repr(nbtrain.caption("c.json", check=True))
    assert "1 image not found" in report and NAMES[0] in report
    assert "skipped 1 broken image" in report and NAMES[1] in report
    Path("empty").mkdir()
    with pytest.raises(
        nbtrain.InputError, match=r"20 of its 20 images are missing. One path tried was .*empty/img 0.jpg"
    ):
        nbtrain.caption("c.json", images="empty")


def saved(image, format, **settings):
    buffer = io.BytesIO()
    image.save(buffer, format, **settings)
    return buffer.getvalue()


def test_every_colour_mode_shows_the_same_picture():
    grey = np.tile(np.linspace(0, 255, 64).astype(np.uint8), (32, 1))
    image, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6
    black_fading_out = Image.merge("LA", [Image.new("L", image.size), Image.fromarray(255 - grey)])
    for content in (
        saved(image, "PNG"),
        saved(image.convert("CMYK"), "JPEG", quality=100),
        saved(image.convert("P"), "GIF"),
        saved(black_fading_out, "PNG"),
        saved(black_fading_out.convert("RGBA"), "WEBP", lossless=True),
        saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG"),
        saved(Image.fromarray(grey.astype(np.uint16) * 16), "TIFF"),
        saved(Image.fromarray(grey.astype(np.float32) / 255), "TIFF"),
        saved(image.rotate(90, expand=True), "JPEG", quality=100, exif=exif),
    ):
        assert np.abs(np.asarray(load_image(content)).astype(int) - grey[..., None]).max() <= 3


@pytest.mark.parametrize("side", [13_100, 60_000])
def test_too_many_pixels_are_refused_before_decoding(side):
    content = bytearray(saved(Image.new("L", (8, 8)), "PNG"))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(BadImage, match="170,000,000 pixels"):
        load_image(bytes(content))


@pytest.mark.parametrize(
    ("caption", "words", "joined"),
    [
        ("A dog 's well-fed, isn’t it?", "a dog 's well-fed isn 't it", "a dog's well-fed isn't it"),
        ("一只狗，在T恤上。", "一 只 狗 在 t 恤 上", "一只狗在t恤上"),
        ("<start> कुत्ता - l'été", "start कुत्ता l'été", "start कुत्ता l'été"),
    ],
)
def test_words(caption, words, joined):
    assert split_words(caption) == words.split()
    assert join_words(words.split()) == joined


def test_a_vocabulary_keeps_its_ids():
    Path("words.txt").write_text("Dog\ncat\n")
    Vocabulary.load(Path("words.txt")).save(Path("v.json"))
    assert Vocabulary.load(Path("v.json")).ids(["<start>", "<end>", "bird", "dog", "cat"]) == [0, 1, 2, 3, 4]


@pytest.mark.real_data
def test_scorers_match_coco(public_data):
    references, results, expected = (
        json.loads((public_data / f"caption/coco_metric_check/{name}.json").read_text())
        for name in ("gts", "res", "expected_scores")
    )
    scores = Scorer([[text.split() for text in references[key]] for key in results]).scores(
        [texts[0].split() for texts in results.values()]
    )
    theirs = {
        name.lower().replace("bleu_", "bleu"): value
        for name, value in expected["recomputed"].items()
        if name != "source"
    }
    assert scores == pytest.approx(theirs, abs=1e-6)


def test_splits_that_number_their_images_alike():
    for number, split in enumerate(("test", "train", "val")):
        Path("set", split).mkdir(parents=True)
        for row in range(12):
            Image.new("RGB", (20 + 30 * number, 20)).save(f"set/{split}/{row}.jpg")
        pd.DataFrame({"id": range(12), "caption": "a dog"}).to_csv(f"set/{split}.csv", index=False)
    split = split_of("set/train.csv", eval="set/val.csv", image="id")
    assert [{Path(path).parent.name for path in side["image"]} for side in (split.train, split.eval)] == [
        {"train"},
        {"val"},
    ]
    Path("set/train").rename("set/a")
    Path("set/val").rename("set/b")
    with pytest.raises(nbtrain.InputError, match=r"both .*/a and .*/b have images"):
        split_of("set/train.csv", image="id")


def test_several_captions_in_a_cell_or_in_numbered_columns():
    draw(".")
    pd.DataFrame({"image": NAMES, "caption": CAPTIONS.values()}).to_csv("lists.csv", index=False)
    wide = pd.DataFrame(
        [(name, *texts) for name, texts in CAPTIONS.items()], columns=["image", "caption_1", "caption_2"]
    )
    assert read("lists.csv") == read(wide) == CAPTIONS
    assert read(wide, text="caption_2") == {name: texts[1:] for name, texts in CAPTIONS.items()}

"""%caption on 3,000 Flickr8k images: quality, and what the feature cache saves."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import pandas as pd
from common import DATA, main, report
from side_by_side import Turn, our_turn, peer_turn, race, report_share_of_peak

import nbtrain
from nbtrain.kernels_support.store.event_log import read_events

FLICKR = DATA / "caption/flickr8k"


def _quality(least: float, **options: Any) -> None:
    train, held, test = (FLICKR / f"Flickr_8k.{split}Images.txt" for split in ("train", "dev", "test"))
    run = nbtrain.caption(train, eval=held, test=test, **options).wait()
    times = [event["time"] for event in read_events(run.path / "events.jsonl") if event["stage"] == "train"]
    report("minutes", (times[-1] - times[0]) / 60, most=30)
    report("CIDEr on dev", run.metrics["cider"])
    report("CIDEr on test", run.metrics["test_cider"], least=least)
    report("BLEU-4 on test", run.metrics["test_bleu4"])


def attention() -> None:
    _quality(0.40)


def lstm() -> None:
    _quality(0.32, decoder="lstm")


def pretrained() -> None:
    """SmolVLM-256M with adapters, greedily, on all test images. The evaluation images are 16 of the dev split."""
    given = {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "lora": 16, "num_beams": 1}
    images, began = int(os.environ.get("IMAGES", "600")), time.monotonic()
    run = nbtrain.caption(_captions("train", images), eval=_captions("dev", 16), epochs=1, eval_every=999, **given)
    run.wait()
    report(f"minutes to train on {images} images", (time.monotonic() - began) / 60, most=60)
    test = FLICKR / "Flickr_8k.testImages.txt"
    report("CIDEr on test", run.evaluate(test)["cider"], least=0.70)
    report("CIDEr on test, untuned", run.evaluate(test, variant="base")["cider"])


def _captions(split: str, images: int) -> Path:
    table = pd.read_csv(FLICKR / "Flickr8k.token.txt", sep="\t", quoting=3, names=["image", "caption"])
    table["image"] = table["image"].str.partition("#")[0]
    table = table[table["image"].isin((FLICKR / f"Flickr_8k.{split}Images.txt").read_text().split()[:images])]
    path = Path(os.environ["NBTRAIN_DIR"], f".{split}.parquet")
    table.assign(image=f"{FLICKR}/images/" + table["image"]).to_parquet(path, index=False)
    return path


def cache() -> None:
    """Three epochs on 128 images. Our time includes filling an empty cache, with the evaluation images too."""
    train, held, runs = _captions("train", 128), _captions("dev", 8), []

    def ours(seed: int) -> Turn:
        shutil.rmtree(Path(os.environ["NBTRAIN_DIR"], ".cache/features"), ignore_errors=True)
        runs.append(nbtrain.caption(train, eval=held, decoder="lstm", epochs=3, eval_every=999, seed=seed, fresh=True))
        return our_turn(runs[-1], "loss", 3 * 5 * 128, "Encoding the images")

    def theirs(seed: int) -> Turn:
        words = runs[-1].path / "stages/train/models/model/vocabulary.json"
        return peer_turn("caption_loop.py", seed, words, train, held, runs[-1].options["precision"])

    rate = race(ours, {"encoding every batch": (theirs, 10)}, "loss")
    # ResNet-50 takes 8.2 GFLOP for an image, which serves 15 rows, and a caption has about 12 words.
    decoding = 12 * 6 * (4 * 512 * (256 + 512) + 512 * len(runs[-1].load().vocabulary))
    report_share_of_peak(rate * (8.2e9 / 15 + decoding), runs[-1].options["precision"])


if __name__ == "__main__":
    main(pretrained, attention, lstm, cache)

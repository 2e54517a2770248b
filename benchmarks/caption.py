"""%caption on 3,000 Flickr8k images: quality, and what the feature cache saves."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

from common import DATA, main, report
from side_by_side import report_share_of_peak

import nbtrain
from nbtrain.kernels_support.event_log import read_events

FLICKR = DATA / "caption/flickr8k"


def _run(**options: Any) -> tuple[Any, float]:
    """With the seconds from its first report to its last checkpoint."""
    run = nbtrain.caption(
        FLICKR / "Flickr_8k.trainImages.txt", eval=FLICKR / "Flickr_8k.devImages.txt", **options
    ).wait()
    times = [event["time"] for event in read_events(run.path / "events.jsonl") if event["stage"] == "train"]
    return run, times[-1] - times[0]


def _quality(least: float, **options: Any) -> None:
    run, seconds = _run(test=FLICKR / "Flickr_8k.testImages.txt", **options)
    report("minutes", seconds / 60, most=30)
    report("CIDEr on dev", run.metrics["cider"])
    report("CIDEr on test", run.metrics["test_cider"], least=least)
    report("BLEU-4 on test", run.metrics["test_bleu4"])


def attention() -> None:
    _quality(0.40)


def lstm() -> None:
    _quality(0.32, decoder="lstm")


def cache() -> None:
    """Our whole run from an empty cache, against only the training steps of a loop that encodes every batch."""
    import timm
    import torch
    from PIL import Image

    from nbtrain.engines.caption.decoders import ShowAndTell

    shutil.rmtree(Path(os.environ["NBTRAIN_DIR"], ".cache/features"), ignore_errors=True)
    run, ours = _run(decoder="lstm", epochs=3, fresh=True)
    report("seconds for three epochs", ours)
    report("CIDEr on dev", run.metrics["cider"])
    encoder = timm.create_model("resnet50", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(encoder))
    words, paths = len(run.load().vocabulary), sorted((FLICKR / "images").iterdir())
    # ResNet-50 takes 8.2 GFLOP an image, and a caption has about 12 words.
    decoding = 3 * run.metrics["train_rows"] * 12 * 6 * (4 * 512 * (256 + 512) + 512 * words)
    report_share_of_peak((8.2e9 * (run.metrics["train_images"] + 300) + decoding) / ours, run.options["precision"])
    decoder = ShowAndTell(2048, words, 256, 512)
    optimizer = torch.optim.Adam(decoder.parameters())
    for precision, least in (("float32", 10), ("bfloat16", None)):
        seconds = []
        for start in range(0, 128, 32):
            began = time.perf_counter()
            with torch.autocast("cpu", enabled=precision == "bfloat16"):
                with torch.no_grad():
                    features = encoder(torch.stack([transform(Image.open(path)) for path in paths[start : start + 32]]))
                labels = torch.randint(words, (32, 12))
                loss = torch.nn.functional.cross_entropy(decoder(features[:, None], labels).transpose(1, 2), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - began)
        theirs = min(seconds) / 32 * 3 * run.metrics["train_rows"]
        report(f"ratio to encoding every batch in {precision}", theirs / ours, least=least)


if __name__ == "__main__":
    main(attention, lstm, cache)

"""Run as a script: under a cap on memory, try each oversized input, and print what came of each as JSON."""

import gzip
import json
import resource
import sys
import time
from pathlib import Path

import pandas as pd
from helpers import easy
from in_process import InProcess
from PIL import Image

import nbtrain
from nbtrain.core.options import convert_given, declared
from nbtrain.engines.registry import get_engine

CAP = 2_500_000_000
BERT, RESNET = sys.argv[1:]


def launch_check(data):
    engine = get_engine("finetune")
    options = engine.options(**convert_given(declared(engine.options), {"data": data}))
    return engine.check(options, thorough=False)[0].task


def classes(count):
    return pd.DataFrame({"text": "the soup", "label": [f"kind{row % count}" for row in range(3 * count)]})


def captions(picture):
    Image.new("RGB", (8, 8)).save("small.png")
    return pd.DataFrame({"image": [picture, "small.png"], "caption": "a dark square"})


def packed_csv():
    with gzip.open("a.csv.gz", "wb", compresslevel=1) as file:
        file.write(b"text,label\n")
        for _ in range(CAP // 5 // 1_000_000 + 1):
            file.write((b"the soup " * 111 + b",1\n") * 1000)
    return launch_check("a.csv.gz")


def long_json():
    rows = ",".join(json.dumps(row) for row in easy(rows=1000).to_dict("records"))
    with Path("a.json").open("w") as file:
        file.writelines(["[", *[rows + ","] * 3000, rows, "]"])
    return launch_check("a.json")


def too_many_classes():
    return nbtrain.finetune(classes(20_001), model=BERT, check=True)


def huge_image():
    Image.new("1", (13_000, 13_000)).save("huge.png")
    return nbtrain.caption(captions("huge.png"), vocab_threshold=1, check=True).train_rows


def huge_cell():
    frame = easy(rows=20)
    frame.iloc[0, 0] = "the soup was fine " * 2_800_000
    return (
        InProcess("finetune", {"data": frame, "model": BERT, "max_steps": 1}, Path("cell"))
        .train()
        .metrics["train_rows"]
    )


def long_query():
    queries = [f"question {row // 2}" if row > 1 else "the soup " * 60_000 for row in range(3000)]
    frame = pd.DataFrame(
        {"query": queries, "passage": [f"answer {row}" for row in range(3000)], "label": [0, 1] * 1500}
    )
    return nbtrain.finetune(frame, task="rerank", model=BERT, eval=0, check=True).train_rows


def many_classes():
    InProcess("finetune", {"data": classes(2000), "model": BERT, "max_steps": 1}, Path("classes")).train()
    return sum(path.stat().st_size for path in Path("classes").rglob("predictions.parquet")) < 100_000


def thin_image():
    from nbtrain.engines.caption.lstm.encoder import Encoder

    return list(Encoder.pretrained(RESNET, 256).pixels([Image.new("RGB", (1, 20_000))]).shape)


resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
outcomes = {}
for case in (packed_csv, long_json, too_many_classes, huge_image, huge_cell, long_query, many_classes, thin_image):
    began = time.process_time()
    try:
        result = case()
    except (nbtrain.InputError, MemoryError) as error:
        result = repr(error)
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    outcomes[case.__name__] = {"result": result, "seconds": time.process_time() - began, "peak": peak}
Path("outcomes.json").write_text(json.dumps(outcomes))

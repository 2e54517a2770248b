"""Exports in their own runtimes, and predicting from a shell. `make runtimes` installs llama.cpp and Ollama."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import DATA, TURNS, main, report, report_ratio

import nbtrain
from nbtrain.data import samples
from nbtrain.export.formats.gguf_runtimes import Ollama

os.environ["PATH"] += "".join(f":{folder}" for folder in Path(sys.prefix).glob("runtimes/*/bin"))


def _scratch(name: str) -> Path:
    return Path(os.environ["NBTRAIN_DIR"], f".{name}")


def gguf() -> None:
    """SmolLM2 tuned on Alpaca's short answers, and asked 20 instructions that it has not seen."""
    rows = pd.read_json(next((DATA / "rlhf/alpaca").glob("*en*.json")))
    rows = rows[(rows["input"] == "") & (rows["output"].str.len() < 300)]
    run = nbtrain.rlhf(
        rows[20:], model="HuggingFaceTB/SmolLM2-135M-Instruct", stages="sft", lora=8, max_steps=16, batch_size=4,
        eval=0.06, eval_every=99, precision="fp32",
    )  # fmt: skip
    prompts, greedy = rows["instruction"][:20].tolist(), {"do_sample": False, "max_new_tokens": 64}
    ours = run.generate(prompts, **greedy)
    report("words in the run's replies, on average", float(np.mean([len(reply.split()) for reply in ours])))
    for quantization, target in (("q8_0", None), (None, 18)):
        folder = run.export(_scratch("gguf"), format="gguf", quantization=quantization)
        theirs = nbtrain.open_model(folder).generate(prompts, **greedy)
        same = sum(first == second for first, second in zip(ours, theirs, strict=True))
        report(f"of 20 replies, the same in llama.cpp at {quantization or 'f16'}", same, least=target)
    ollama = Ollama(folder)
    replies = [ollama.reply([{"role": "user", "content": prompt}], {"max_new_tokens": 512}) for prompt in prompts]
    report("of 20 replies, ended by themselves in Ollama", sum(reply.ended for reply in replies), least=20)


def _classifiers() -> dict[str, Path]:
    """DistilBERT for SST-2, as transformers and as int8 ONNX. Exports that are there already are kept."""
    folders = {"transformers": _scratch("transformers"), "onnx": _scratch("onnx")}
    if not all(folder.exists() for folder in folders.values()):
        rows = pd.read_csv(DATA / "finetune/sst2/train.tsv", sep="\t", nrows=400)
        run = nbtrain.finetune(
            rows, model="distilbert/distilbert-base-uncased-finetuned-sst-2-english", max_steps=4, batch_size=16,
            lr=1e-5, eval_every=99,
        )  # fmt: skip
        run.export(folders["transformers"])
        run.export(folders["onnx"], format="onnx", quantization="int8")
    return folders


def onnx_exports() -> None:
    """Only prepares `onnx`, so that with NBTRAIN_DIR its timing can run by itself."""
    for name, folder in _classifiers().items():
        report(f"MB as {name}", sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6)


def onnx() -> None:
    """The code of the ONNX export's card against `pipeline`, on SST-2's 872 evaluation sentences."""
    import transformers

    folders, rows = _classifiers(), pd.read_csv(DATA / "finetune/sst2/dev.tsv", sep="\t", quoting=3)
    texts, pipe = rows["sentence"].tolist(), transformers.pipeline("text-classification", folders["transformers"])
    card = re.search(r"```python\n.*?\n(.*?)print", (folders["onnx"] / "README.md").read_text(), re.DOTALL)
    exec(card[1], names := {"folder": folders["onnx"]})
    order = np.argsort([len(ids) for ids in pipe.tokenizer(texts)["input_ids"]])

    def tuned() -> list[str]:
        results = pipe([texts[row] for row in order], batch_size=32)
        return [results[place]["label"] for place in np.argsort(order)]

    sides = {
        "int8 ONNX": lambda: names["predict"](texts),
        "pipeline, in batches sorted by length": tuned,
        "pipeline, on its defaults": lambda: [result["label"] for result in pipe(texts)],
    }
    names["predict"](texts[:16]), pipe(texts[:4])
    seconds, accuracy = {side: [] for side in sides}, {}
    for turn in range(TURNS):
        for side in list(sides)[: 2 if turn else 3]:
            began = time.perf_counter()
            accuracy[side] = 100 * float((np.array(sides[side](), dtype=int) == rows["label"]).mean())
            seconds[side].append(time.perf_counter() - began)
    ours = seconds["int8 ONNX"]
    for side, theirs in seconds.items():
        report(f"{side}: rows a second", len(texts) / float(np.median(theirs)))
        report(f"{side}: accuracy", accuracy[side])
        if theirs is not ours:
            report_ratio(f"speed against {side}", theirs, ours[: len(theirs)], least=2)
    report("points of accuracy lost", accuracy["pipeline, on its defaults"] - accuracy["int8 ONNX"], most=0.5)


def _peak_bytes(*command: object) -> int:
    """Of the command and its model server together, sampled ten times a second."""
    child = psutil.Popen(
        list(map(str, command)), env=os.environ | {"NBTRAIN_SPARE_SECONDS": "0"}, stdout=subprocess.DEVNULL
    )
    peak = 0
    while child.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in (child, *child.children(recursive=True))))
        time.sleep(0.1)
    assert child.returncode == 0
    return peak


def memory() -> None:
    """`nbtrain predict` from CSV to Parquet, with every column kept."""
    rows = samples.make("clicks")
    run = nbtrain.widedeep(rows, hidden_size="32", max_steps=20).wait()
    peaks = {}
    for count in (100_000, 1_000_000):
        table = rows.sample(count, replace=True, random_state=0).assign(impression_id=range(count))
        table.to_csv(source := _scratch("rows.csv"), index=False)
        out = _scratch("out.parquet")
        peaks[count] = _peak_bytes(
            sys.executable, "-m", "nbtrain", "predict", run.path, source, "--out", out, "--keep", "*"
        )
        assert pd.read_parquet(out, columns=["impression_id"])["impression_id"].astype(int).tolist() == list(
            range(count)
        )
        report(f"MB at the peak for {count:,} rows", peaks[count] / 1e6)
    report("a million rows over a hundred thousand", peaks[1_000_000] / peaks[100_000], most=1.05)


if __name__ == "__main__":
    main(gguf, onnx_exports, onnx, memory)

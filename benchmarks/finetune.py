"""%finetune on public data: quality, and the waits that users feel."""

import math
import os
import statistics
import time
from pathlib import Path
from typing import Any

from common import DATA, main, report
from jupyter_client.manager import start_new_kernel

import nbtrain
from nbtrain.kernels_support.hosts import HostedModel

SETS = DATA / "finetune"
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"


def sst2() -> None:
    run = nbtrain.finetune(SETS / "sst2/train.tsv", eval=SETS / "sst2/dev.tsv", model=TINY_BERT, epochs=1, lr=3e-4)
    report("accuracy", run.metrics["accuracy"], least=0.81)
    report("evaluation rows", run.metrics["eval_rows"], least=872)


def mrpc() -> None:
    run = nbtrain.finetune(
        SETS / "mrpc/train.tsv", eval=SETS / "mrpc/dev.tsv", model="distilbert/distilbert-base-uncased"
    )
    report("accuracy", run.metrics["accuracy"], least=0.83)
    report("f1", run.metrics["f1"], least=0.88)


def stsb() -> None:
    metrics = nbtrain.finetune(SETS / "stsb/train.tsv", eval=SETS / "stsb/dev.tsv", model=TINY_BERT).metrics
    report("rmse", metrics["rmse"], most=metrics["baseline_rmse"])
    report("pearson", metrics["pearson"])


def wnut17() -> None:
    data = {"data": SETS / "wnut17/wnut17train.conll", "eval": SETS / "wnut17/emerging.dev.conll"}
    metrics = nbtrain.finetune(**data, model="distilbert/distilbert-base-uncased", epochs=1, lr=1e-4).metrics
    report("f1", metrics["f1"], least=metrics["baseline_f1"])


def waimai() -> None:
    metrics = nbtrain.finetune(SETS / "waimai_10k/waimai_10k.csv", limit=1500, eval=0.25, epochs=1).metrics
    report("accuracy", metrics["accuracy"], least=metrics["baseline_accuracy"])


def wikitext2() -> None:
    held = Path(os.environ["NBTRAIN_DIR"]) / "held.txt"
    held.write_text("".join((SETS / "wikitext2/test.txt").read_text().splitlines(keepends=True)[:120]))
    for name, given in {
        "distilgpt2": {"model": "distilbert/distilgpt2", "max_steps": 15, "eval_every": 15},
        "pythia-14m from scratch": {
            "model": "EleutherAI/pythia-14m",
            "from_scratch": True,
            "max_steps": 60,
            "eval_every": 60,
        },
    }.items():
        run = nbtrain.finetune(SETS / "wikitext2/valid.txt", eval=held, block_size=128, **given)
        report(f"{name}: perplexity", run.metrics["perplexity"], most=run.metrics["perplexity_before"])
        independent = _plain_perplexity(run.export(held.with_name("export")), held.read_text(), 128)
        report(f"{name}: % from plain transformers", 100 * abs(run.metrics["perplexity"] / independent - 1), most=1)


def _plain_perplexity(folder: Path, text: str, block: int) -> float:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        losses = [
            (float(model(part, labels=part).loss), part.shape[1] - 1)
            for part in ids.split(block, 1)
            if part.shape[1] > 1
        ]
    return math.exp(sum(loss * count for loss, count in losses) / sum(count for _, count in losses))


def waits() -> None:
    line = f"run = %finetune {SETS}/sst2/train.tsv --eval {SETS}/sst2/dev.tsv --text sentence --label label"
    timings: dict[str, list[float]] = {"%load_ext": [], "%finetune on SST-2": []}
    for _ in range(3):
        manager, client = start_new_kernel()

        def timed(code: str, client: Any = client) -> float:
            began = time.perf_counter()
            assert client.execute_interactive(code, output_hook=lambda _: None)["content"]["status"] == "ok"
            return time.perf_counter() - began

        timings["%load_ext"].append(timed("%load_ext nbtrain"))
        timings["%finetune on SST-2"].append(timed(f"{line} --model {TINY_BERT} --fresh"))
        timed("run.stop(); import sys; assert 'torch' not in sys.modules")
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    for name, seconds in timings.items():
        report(f"{name}, seconds in a new kernel", statistics.median(seconds), most=1)

    model = HostedModel("benchmark", "finetune", "distilbert/distilgpt2", {})
    first_token = []
    for _ in range(6):
        began = time.perf_counter()
        updates = model.stream("play", (["Once upon a time"], {"do_sample": True, "max_new_tokens": 5}), {})
        next(updates)
        first_token.append(time.perf_counter() - began)
        list(updates)
    report("warm distilgpt2, seconds to the first token", statistics.median(first_token[1:]), most=0.5)


if __name__ == "__main__":
    main(sst2, mrpc, stsb, wnut17, waimai, wikitext2, waits)

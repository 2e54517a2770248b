"""%finetune on public data: quality, and speed beside Trainer."""

import math
import os
import statistics
import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import DATA, TURNS, main, report, report_ratio, report_text
from side_by_side import ON_GPU, RACING, Turn, on_defaults_and_tuned, our_turn, peer_turn, race, report_share_of_peak

import nbtrain

SETS = DATA / "finetune"
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
READING = "Reading the texts with the frozen model"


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
    run = nbtrain.finetune(SETS / "stsb/train.tsv", eval=SETS / "stsb/dev.tsv", model=TINY_BERT)
    report("rmse", run.metrics["rmse"], most=run.baselines["value"]["always guessing the mean"])
    report("pearson", run.metrics["pearson"])


def wnut17() -> None:
    data = {"data": SETS / "wnut17/wnut17train.conll", "eval": SETS / "wnut17/emerging.dev.conll"}
    metrics = nbtrain.finetune(**data, model="distilbert/distilbert-base-uncased", epochs=1, lr=1e-4).metrics
    report("f1", metrics["f1"], least=metrics["baseline_f1"])


def waimai() -> None:
    run = nbtrain.finetune(SETS / "waimai_10k/waimai_10k.csv", limit=1500, eval=0.25, epochs=1)
    report("accuracy", run.metrics["accuracy"], least=run.baselines["value"]["always guessing the commonest label"])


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


def _sentences(rows: int) -> list[Path]:
    """Write so many of SST-2's training rows, and its evaluation rows."""
    files = [Path(os.environ["NBTRAIN_DIR"], f".{name}.parquet") for name in (f"train-{rows}", "dev")]
    train, held = (pd.read_csv(SETS / f"sst2/{name}.tsv", sep="\t", quoting=3) for name in ("train", "dev"))
    for frame, path in zip((train.sample(rows, random_state=0), held), files, strict=True):
        frame[["sentence", "label"]].to_parquet(path, index=False)
    return files


def _speed(model: str, lr: float, rows: int, least: float) -> None:
    """One epoch in batches of 32. A sentence encoder's head is fitted before the first step, and that is timed too."""
    import transformers

    files, runs, step_rates = _sentences(rows), [], []

    def ours(seed: int) -> Turn:
        given = {"model": model, "epochs": 1, "lr": lr, "batch_size": 32, "seed": seed}
        runs.append(nbtrain.finetune(files[0], eval=files[1], **given, **RACING))
        whole = our_turn(runs[-1], "accuracy", preparing=READING if model == MINILM else None)
        step_rates.append(our_turn(runs[-1], "accuracy").rate)
        return whole

    def theirs(seed: int, setup: str) -> Turn:
        return peer_turn(
            "plain_trainer.py", seed, "classify", setup, model, *files, runs[-1].options["precision"], lr, 32
        )

    race(ours, on_defaults_and_tuned("Trainer", theirs, least), "accuracy")
    report("our rows a second in the steps alone", statistics.median(step_rates))
    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(model),
        transformers.AutoConfig.from_pretrained(model),
    )
    tokens = statistics.mean(map(len, tokenizer(pd.read_parquet(files[0])["sentence"].tolist())["input_ids"]))
    weights = config.num_hidden_layers * 12 * config.hidden_size**2
    report_share_of_peak(statistics.median(step_rates) * tokens * 6 * weights, runs[-1].options["precision"])


def speed() -> None:
    if ON_GPU:
        _speed("google-bert/bert-base-uncased", 3e-5, 32_000, least=3)
    else:
        _speed(TINY_BERT, 3e-4, 32_000, least=2)


def speed_minilm() -> None:
    _speed(MINILM, 1e-4, 4800, least=2.5)


def speed_distilbert() -> None:
    _speed("distilbert/distilbert-base-uncased", 5e-5, 1920, least=2)


def _predicting(model: str, count: int) -> None:
    """Both sides start from a list of texts that all differ, and a model that is loaded. Sorting is timed."""
    import transformers

    files = _sentences(2000)
    run = nbtrain.finetune(files[0], eval=files[1], model=model, epochs=1)
    pipe = transformers.pipeline("text-classification", run.export(files[0].with_name(f".{run.name}"), check=False))
    rows = pd.read_csv(SETS / "sst2/train.tsv", sep="\t", quoting=3).drop_duplicates("sentence")
    rows = pd.concat([rows, rows.assign(sentence=rows["sentence"] + "indeed")]).sample(count, random_state=0)
    texts = rows["sentence"].tolist()

    def theirs(some: list[str]) -> list[str]:
        order = np.argsort([len(ids) for ids in pipe.tokenizer(some)["input_ids"]])
        results = pipe([some[row] for row in order], batch_size=64)
        return [results[place]["label"] for place in np.argsort(order)]

    sides = {"ours": lambda some: run.predict(some)["prediction"].tolist(), "pipeline": theirs}
    seconds, accuracy = {side: [] for side in sides}, {}
    for side in list(sides) * TURNS:
        sides[side](texts[:8])
        began = time.perf_counter()
        accuracy[side] = float((np.array(sides[side](texts), dtype=int) == rows["label"]).mean())
        seconds[side].append(time.perf_counter() - began)
    for side in sides:
        report_text(side, f"{count / statistics.median(seconds[side]):,.0f} a second, accuracy {accuracy[side]:.4f}")
    report_ratio("ratio to pipeline in sorted batches", seconds["pipeline"], seconds["ours"], least=1.5)
    config, tokens = pipe.model.config, sum(map(len, pipe.tokenizer(texts)["input_ids"]))
    layers = config.num_hidden_layers - 10 / 12  # The last needs only keys and values for most tokens.
    report_share_of_peak(2 * tokens * layers * 12 * config.hidden_size**2 / statistics.median(seconds["ours"]), "fp32")


def predicting() -> None:
    _predicting(TINY_BERT, 100_000)


def predicting_minilm() -> None:
    _predicting(MINILM, int(os.environ.get("TEXTS", 100_000)))


def two_at_once() -> None:
    """From the first line to the end of both runs, with a spare process ready."""
    files = _sentences(1280)

    def start(seed: int, **changes: int) -> nbtrain.Run:
        given = {"model": MINILM, "epochs": 1, "batch_size": 32, "eval": 0.05, "seed": seed, **RACING, **changes}
        return nbtrain.finetune(files[0], **given)

    start(0, max_steps=20).wait()
    apart, together = [], []
    for _ in range(TURNS):
        began = time.monotonic()
        alone = [start(seed).wait() for seed in (0, 1)]
        apart.append(time.monotonic() - began)
        began = time.monotonic()
        both = [run.wait() for run in [start(seed) for seed in (0, 1)]]
        together.append(time.monotonic() - began)
    report_ratio("time together over time one after the other", together, apart, most=1)
    pairs = zip(alone, both, strict=True)
    report_text(
        "losses apart and together", "; ".join(f"{a.metrics['loss']:.5f}, {b.metrics['loss']:.5f}" for a, b in pairs)
    )


if __name__ == "__main__":
    races = speed, speed_minilm, speed_distilbert, predicting, predicting_minilm, two_at_once
    main(sst2, mrpc, stsb, wnut17, waimai, wikitext2, *races)

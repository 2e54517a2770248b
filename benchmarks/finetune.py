"""%finetune on public data: quality, and speed beside Trainer."""

import math
import os
import statistics
from pathlib import Path

import pandas as pd
from common import DATA, main, report
from side_by_side import ON_GPU, RACING, Turn, on_defaults_and_tuned, our_turn, peer_turn, race, report_share_of_peak

import nbtrain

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


def speed() -> None:
    import transformers

    files = [Path(os.environ["NBTRAIN_DIR"], f".{name}.parquet") for name in ("train", "dev")]
    train, held = (pd.read_csv(SETS / f"sst2/{name}.tsv", sep="\t", quoting=3) for name in ("train", "dev"))
    train = train.sample(32_000, random_state=0)
    for frame, path in zip((train, held), files, strict=True):
        frame[["sentence", "label"]].to_parquet(path, index=False)
    model, lr = ("google-bert/bert-base-uncased", 3e-5) if ON_GPU else (TINY_BERT, 3e-4)
    runs = []

    def ours(seed: int) -> Turn:
        runs.append(nbtrain.finetune(files[0], eval=files[1], model=model, epochs=1, lr=lr, seed=seed, **RACING))
        return our_turn(runs[-1], "accuracy")

    def theirs(seed: int, setup: str) -> Turn:
        return peer_turn(
            "plain_trainer.py", seed, "classify", setup, model, *files, runs[-1].options["precision"], lr, 32
        )

    rate = race(ours, on_defaults_and_tuned("Trainer", theirs, 3 if ON_GPU else 2), "accuracy")
    tokenizer, config = (
        transformers.AutoTokenizer.from_pretrained(model),
        transformers.AutoConfig.from_pretrained(model),
    )
    tokens = statistics.mean(map(len, tokenizer(train["sentence"].tolist())["input_ids"]))
    weights = config.num_hidden_layers * 12 * config.hidden_size**2
    report_share_of_peak(rate * tokens * 6 * weights, runs[-1].options["precision"])


if __name__ == "__main__":
    main(sst2, mrpc, stsb, wnut17, waimai, wikitext2, speed)

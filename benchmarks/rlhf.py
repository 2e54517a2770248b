"""%rlhf on public data: whether PPO and the reward model learn, and SFT's speed beside TRL's."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
from common import DATA, main, report

import nbtrain

HH = DATA / "rlhf/hh_harmless_base/test.jsonl"
GPT2 = "distilbert/distilgpt2"
PEERS = Path(__file__).parents[1] / ".venv-peers"


def ppo() -> None:
    def openings(name: str) -> pd.Series:
        words = pd.read_csv(DATA / "finetune/sst2" / name, sep="\t", quoting=3)["sentence"].str.split()
        return words[words.str.len() > 8].str[:4].str.join(" ").drop_duplicates()

    judge = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    began = time.monotonic()
    run = nbtrain.rlhf(
        openings("train.tsv").sample(4000, random_state=0),
        eval=128 / 4000,
        model=GPT2,
        reward=judge,
        max_new_tokens=12,
        episodes=2560,
        kl_coef=0.02,
        ppo_lr=5e-5,
        eval_every=40,
    )
    report("KL on the evaluation prompts", run.metrics["kl"], most=10)
    report("minutes", (time.monotonic() - began) / 60, most=15)

    import torch
    import transformers

    # These prompts chose no checkpoint, and plain transformers does the sampling and the judging.
    prompts = sorted(set(openings("dev.tsv")) - set(openings("train.tsv")))[:256]
    classify = transformers.pipeline("text-classification", judge)
    for name, model in {
        "before": GPT2,
        "after": str(run.export(Path(os.environ["NBTRAIN_DIR"], "out")) / "actor"),
    }.items():
        write = transformers.pipeline("text-generation", model)
        write.tokenizer.pad_token, write.tokenizer.padding_side = write.tokenizer.eos_token, "left"
        torch.manual_seed(0)
        texts = [
            result[0]["generated_text"]
            for result in write(prompts, do_sample=True, top_k=0, temperature=1.0, max_new_tokens=12, batch_size=64)
        ]
        share = statistics.mean(result["label"] == "POSITIVE" for result in classify(texts))
        report(f"share positive on {len(prompts)} new prompts, {name}", share, least=0.9 if name == "after" else None)
    print(*(f"    {text!r}" for text in texts[::32]), sep="\n")


def reward_model() -> None:
    pairs = pd.read_json(HH, lines=True)
    run = nbtrain.rlhf(
        pairs[:1600],
        test=pairs[1600:],
        stages="rm",
        model=GPT2,
        max_length=128,
        prompt_max_length=48,
        overlong="truncate",
    )
    report("accuracy on its own evaluation pairs", run.metrics["rm_accuracy"])
    report(f"accuracy on the other {run.metrics['test_rows']} pairs", run.metrics["test_rm_accuracy"], least=0.6)


def sft_speed() -> None:
    """Both sides train the same rows in batches of 8, in the same precision and without dropout. Only training steps
    are timed.
    """
    if not PEERS.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", PEERS, "trl==1.10.0"], check=True
        )
    data = pd.read_json(HH, lines=True).sample(110, random_state=0)
    run = nbtrain.rlhf(data, eval=0.05, stages="sft", model=GPT2, epochs=1, eval_every=999, batch_size=8)
    rows, times = run.metrics["train_rows"], run.history.set_index("step")["time"]
    events = [json.loads(line) for line in (run.path / "events.jsonl").read_text().splitlines()]
    ends = [event["time"] for event in events if "train_loss" in event.get("values", {})]
    ours = rows / (ends[-1] - times[0].timestamp())
    peer = [
        sys.executable,
        Path(__file__).parent / "peers/trl_sft.py",
        run.path / "stages/sft/train.jsonl",
        GPT2,
        run.options["precision"],
    ]
    theirs = float(
        subprocess.run(
            peer, env=os.environ | {"PYTHONPATH": str(PEERS)}, check=True, stdout=subprocess.PIPE
        ).stdout.split()[-1]
    )
    report(f"rows per second in {run.options['precision']}", ours)
    report("TRL's", theirs)
    report("ratio", ours / theirs, least=3)


if __name__ == "__main__":
    main(ppo, reward_model, sft_speed)

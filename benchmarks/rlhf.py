"""%rlhf on public data: whether PPO, the reward model and KTO learn, and each stage's speed beside TRL's."""

import os
import statistics
import time
from pathlib import Path
from typing import Any

import pandas as pd
from common import DATA, main, report
from side_by_side import ON_GPU, RACING, Turn, on_defaults_and_tuned, our_turn, peer_turn, race, report_share_of_peak

import nbtrain
from nbtrain.data import samples

HH = DATA / "rlhf/hh_harmless_base/test.jsonl"
GPT2 = "distilbert/distilgpt2"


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
        episodes=2304,
        kl_coef=0.02,
        ppo_passes=1,
        ppo_lr=1.1e-4,
        eval_every=24,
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


def kto() -> None:
    """KTO gets each side of a pair as a row of its own, in any order. Both are then judged on the same pairs."""
    pairs = pd.read_json(HH, lines=True)
    train, held, test = pairs[:1160], pairs[1160:1200], pairs[1200:]
    rated = train.melt(var_name="label", value_name="conversation").sample(frac=1, random_state=0, ignore_index=True)
    rated["label"] = rated["label"] == "chosen"
    given = {"model": "EleutherAI/pythia-14m", "eval": held, "test": test, "eval_every": 10**6}
    given |= {"max_length": 128, "prompt_max_length": 48, "overlong": "truncate"}
    paired = nbtrain.rlhf(train, stages="dpo", batch_size=8, **given).metrics
    report(f"DPO's accuracy on {paired['test_rows']} pairs", paired["test_dpo_accuracy"])
    unpaired = nbtrain.rlhf(rated, stages="kto", batch_size=16, **given).metrics
    report("KTO's", unpaired["test_kto_accuracy"], least=paired["test_dpo_accuracy"] - 0.03)


def _race(
    stage: str, data: Any, least: float, quality: str, reward: Any = "", model: str = GPT2, **given: Any
) -> tuple[float, Any]:
    """Both sides train the same rows in equal batches, in the same precision and without dropout."""
    runs = []

    def ours(seed: int) -> Turn:
        runs.append(nbtrain.rlhf(data, stages=stage, model=model, seed=seed, **RACING, reward=reward or None, **given))
        return our_turn(
            runs[-1], quality, given.get("episodes"), "Scoring with the reference" if stage == "dpo" else None
        )

    def theirs(seed: int, setup: str) -> Turn:
        run = runs[-1]
        return peer_turn(
            "trl_trainers.py",
            seed,
            stage,
            setup,
            run.path / "stages" / stage,
            model,
            run.options["precision"],
            given["lr"],
            reward,
            trl="1.10.0" if stage == "ppo" else "1.20.0",  # PPO has left the later one.
        )

    return race(ours, on_defaults_and_tuned("TRL", theirs, least), quality), runs[-1]


def _dialogues(rows: int) -> pd.DataFrame:
    """Those short enough that neither side cuts or drops any."""
    pairs = pd.read_json(HH, lines=True)
    return pairs[pairs.map(len).max(axis=1) < 1000].sample(rows, random_state=0)


def _shorter_wins(rows: int) -> pd.DataFrame:
    """People's own preferences take thousands of pairs to learn. This one shows in a race which side learns more."""
    pairs = [sorted(pair, key=len) for pair in _dialogues(rows)[["chosen", "rejected"]].to_numpy()]
    return pd.DataFrame(pairs, columns=["chosen", "rejected"])


def sft_speed() -> None:
    import transformers

    data = _dialogues(160)
    rate, run = _race("sft", data, 2 if ON_GPU else 1.5, "loss", eval=0.1, epochs=1, batch_size=8, lr=5e-5)
    tokens = statistics.mean(
        map(len, transformers.AutoTokenizer.from_pretrained(GPT2)(data["chosen"].tolist())["input_ids"])
    )
    report_share_of_peak(rate * tokens * 6 * 6 * 12 * 768**2, run.options["precision"])


def rm_speed() -> None:
    _race("rm", _shorter_wins(120), 2, "loss", eval=0.2, epochs=1, batch_size=8, lr=5e-5)


def dpo_speed() -> None:
    _race("dpo", _shorter_wins(80), 2, "loss", eval=0.2, epochs=1, batch_size=8, lr=2e-5)


def _ppo_race(model: str, prompts: pd.Series, episodes: int) -> None:
    """The reward model is the policy with a random head, since TRL needs one that shares its tokenizer."""
    import transformers

    transformers.set_seed(0)
    folder = Path(os.environ["NBTRAIN_DIR"], f".reward-{Path(model).name}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>")
    transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype="float32"
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    given = {"eval": prompts[-2:], "episodes": episodes, "batch_size": 16, "max_new_tokens": 16, "lr": 1e-5}
    _race("ppo", prompts[:episodes], 2.5, "train_reward", folder, model, **given)


def ppo_speed() -> None:
    sentences = pd.read_csv(DATA / "finetune/sst2/dev.tsv", sep="\t", quoting=3)["sentence"]
    _ppo_race(GPT2, sentences.str.split().str[:6].str.join(" "), 64)


def ppo_chat_speed() -> None:
    """A chat model, whose template opens every prompt with the same system turn."""
    _ppo_race("HuggingFaceTB/SmolLM2-135M-Instruct", samples.make("sums")["question"], 16)


if __name__ == "__main__":
    main(ppo, reward_model, kto, sft_speed, rm_speed, dpo_speed, ppo_speed, ppo_chat_speed)

"""TRL's trainers on a split that nbtrain saved.

Tuned, as its guide to speed advises, they do without gradient checkpointing, pack SFT's rows and group pairs by length.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from nbtrain.engines.rlhf.data.dialogue import Dialogue

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
MAX_LENGTH = 512
stage, setup, folder, model, precision, lr = sys.argv[1:7]
tuned = setup == "tuned"
transformers.set_seed(seed := int(os.environ["SEED"]))


def records(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


def turns(row: dict[str, Any]) -> list[dict[str, str]]:
    return row["prompt"] if isinstance(row["prompt"], list) else [{"role": "user", "content": row["prompt"]}]


def texts(name: str) -> list[dict[str, str]]:
    rows = []
    for row in records(name):
        said = "".join(
            f"\n\n{'Human' if turn['role'] == 'user' else 'Assistant'}: {turn['content']}" for turn in turns(row)
        )
        rows.append({name: f" {text}" for name, text in row.items()} | {"prompt": f"{said}\n\nAssistant:"})
    return rows


def ppo(settings: dict[str, Any]) -> tuple[float, float]:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>", padding_side="left")
    prompts = [row["prompt"] for row in records("train.jsonl")]
    if tokenizer.chat_template:
        chats = [turns(row) for row in records("train.jsonl")]
        prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        settings |= {"stop_token": "eos", "missing_eos_penalty": 1.0}
    data = datasets.Dataset.from_dict({"input_ids": tokenizer(prompts)["input_ids"]})
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32") for _ in range(2))
    reward, value = (transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[7]) for _ in range(2))
    settings |= {"per_device_train_batch_size": 16, "total_episodes": len(prompts), "num_sample_generations": 0}
    config = PPOConfig(**settings, num_ppo_epochs=2, response_length=16, temperature=1.0)
    trainer = PPOTrainer(config, tokenizer, policy, reference, reward, data, value, eval_dataset=data)
    began = time.perf_counter()
    trainer.train()
    return len(prompts) / (time.perf_counter() - began), trainer.state.log_history[-1]["objective/scores"]


def tokenised(name: str) -> datasets.Dataset:
    """Our very tokens, so that both sides train on every reply of a dialogue and their losses compare."""
    dialogue = Dialogue(transformers.AutoTokenizer.from_pretrained(model), None)
    encoded = dialogue.encode([(turns(row), row["chosen"]) for row in records(name)])
    labels = [[token if on else -100 for token, on in zip(row.ids, row.trained, strict=True)] for row in encoded]
    return datasets.Dataset.from_dict({"input_ids": [row.ids for row in encoded], "labels": labels})


def supervised(settings: dict[str, Any]) -> tuple[float, float]:
    config, trainer_class = (
        getattr(trl, {"sft": "SFT", "rm": "Reward", "dpo": "DPO"}[stage] + part) for part in ("Config", "Trainer")
    )
    train, held = (
        tokenised(name) if stage == "sft" else datasets.Dataset.from_list(texts(name))
        for name in ("train.jsonl", "eval.jsonl")
    )
    if tuned and stage == "sft":  # As many packed rows as hold the tokens of our eight dialogues.
        rows = max(round(8 * statistics.mean(map(len, train["input_ids"])) / MAX_LENGTH), 1)
        settings |= {"packing": True, "eval_packing": False, "per_device_train_batch_size": rows}
        settings |= {"use_liger_kernel": torch.cuda.is_available()}
    elif tuned:
        settings |= {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
        train, held = (side.map(with_length) for side in (train, held))
    loading = NO_DROPOUT | ({"pad_token_id": 50256} if stage == "rm" else {})
    trainer = trainer_class(
        model,
        args=config(**settings, max_length=MAX_LENGTH, model_init_kwargs=loading),
        train_dataset=train,
        eval_dataset=held,
    )
    seconds = trainer.train().metrics["train_runtime"]
    return len(train) / seconds, trainer.evaluate()["eval_loss"] if stage != "sft" else mean_token_loss(trainer, held)


def with_length(row: dict[str, str]) -> dict[str, int]:
    return {"length": len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"]))}


@torch.no_grad()
def mean_token_loss(trainer: Any, held: datasets.Dataset) -> float:
    """TRL averages its batches' means, and we average over all tokens."""
    network, total, count = trainer.model.eval(), 0.0, 0
    for row in held:
        ids, labels = (torch.tensor(row[name], device=network.device) for name in ("input_ids", "labels"))
        logits = network.lm_head(network.base_model(ids[None])[0][0, :-1]).float()
        total += float(torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum"))
        count += int((labels[1:] != -100).sum())
    return total / count


with tempfile.TemporaryDirectory() as scratch:
    shared = {
        "output_dir": scratch, "per_device_train_batch_size": 8, "num_train_epochs": 1, "learning_rate": float(lr),
        "bf16": precision == "bf16", "fp16": precision == "fp16", "use_cpu": not torch.cuda.is_available(),
        "save_strategy": "no", "disable_tqdm": True, "seed": seed,
    }  # fmt: skip
    if tuned:
        shared["gradient_checkpointing"] = False
        # Its default of padding to a multiple of 128 is for a GPU's kernels.
        shared |= {} if stage == "ppo" or torch.cuda.is_available() else {"pad_to_multiple_of": None}
    rate, quality = (ppo if stage == "ppo" else supervised)(shared)
print(json.dumps({"rate": rate, "quality": quality}))

"""TRL's trainers on a split that nbtrain saved."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
stage, folder, model, precision, lr = sys.argv[1:6]
transformers.set_seed(seed := int(os.environ["SEED"]))


def texts(name: str) -> list[dict[str, str]]:
    rows = []
    for row in map(json.loads, Path(folder, name).read_text().splitlines()):
        turns = row["prompt"] if isinstance(row["prompt"], list) else [{"role": "user", "content": row["prompt"]}]
        said = "".join(f"\n\n{'Human' if turn['role'] == 'user' else 'Assistant'}: {turn['content']}" for turn in turns)
        rows.append({name: f" {text}" for name, text in row.items()} | {"prompt": f"{said}\n\nAssistant:"})
    return rows


def ppo(settings: dict[str, Any]) -> tuple[float, float]:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, pad_token="<|endoftext|>", padding_side="left")
    prompts = [json.loads(line)["prompt"] for line in Path(folder, "train.jsonl").read_text().splitlines()]
    data = datasets.Dataset.from_dict({"input_ids": tokenizer(prompts)["input_ids"]})
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(model) for _ in range(2))
    reward, value = (transformers.AutoModelForSequenceClassification.from_pretrained(sys.argv[6]) for _ in range(2))
    settings |= {"per_device_train_batch_size": 16, "total_episodes": len(prompts), "num_sample_generations": 0}
    config = PPOConfig(**settings, num_ppo_epochs=2, response_length=16, temperature=1.0)
    trainer = PPOTrainer(config, tokenizer, policy, reference, reward, data, value, eval_dataset=data)
    began = time.perf_counter()
    trainer.train()
    return len(prompts) / (time.perf_counter() - began), trainer.state.log_history[-1]["objective/scores"]


def supervised(settings: dict[str, Any]) -> tuple[float, float]:
    config, trainer_class = (
        getattr(trl, {"sft": "SFT", "rm": "Reward", "dpo": "DPO"}[stage] + part) for part in ("Config", "Trainer")
    )
    train, held = (datasets.Dataset.from_list(texts(name)) for name in ("train.jsonl", "eval.jsonl"))
    if stage == "sft":
        train, held = (side.rename_column("chosen", "completion") for side in (train, held))
    loading = NO_DROPOUT | ({"pad_token_id": 50256} if stage == "rm" else {})
    trainer = trainer_class(
        model,
        args=config(**settings, max_length=512, model_init_kwargs=loading),
        train_dataset=train,
        eval_dataset=held,
    )
    seconds = trainer.train().metrics["train_runtime"]
    return len(trainer.train_dataset) / seconds, trainer.evaluate()["eval_loss"]


with tempfile.TemporaryDirectory() as scratch:
    # Its default of gradient checkpointing is turned off, since it costs time and we do without it too.
    shared = {
        "output_dir": scratch, "per_device_train_batch_size": 8, "num_train_epochs": 1, "learning_rate": float(lr),
        "bf16": precision == "bf16", "use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": False,
        "save_strategy": "no", "disable_tqdm": True, "seed": seed,
    }  # fmt: skip
    rate, quality = (ppo if stage == "ppo" else supervised)(shared)
print(json.dumps({"rate": rate, "quality": quality}))

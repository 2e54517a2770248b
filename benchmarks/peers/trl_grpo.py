"""TRL's GRPOTrainer on the sums that an nbtrain run trained on, with that run's settings.

Tuned, as its guide to speed advises, it does without gradient checkpointing. It samples through transformers.
"""

import json
import os
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl

setup, folder, options = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
test = sys.argv[4:]
transformers.set_seed(seed := int(os.environ["SEED"]))


def sums(path: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text().splitlines())
    return [{"prompt": [{"role": "user", "content": row["prompt"]}], "answer": row["answer"]} for row in rows]


def is_right(text: str, answer: int) -> float:
    numbers = re.findall(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?", text)
    return float(bool(numbers) and float(numbers[-1]) == answer)


def reward(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    return [is_right(said[0]["content"], truth) for said, truth in zip(completions, answer, strict=True)]


def accuracy(model: Any, tokenizer: Any, rows: list[dict[str, Any]]) -> float:
    tokenizer.padding_side = "left"
    asked = [row["prompt"] for row in rows]
    inputs = tokenizer.apply_chat_template(asked, add_generation_prompt=True, padding=True, return_tensors="pt")
    ids = model.generate(
        **inputs.to(model.device), do_sample=False, max_new_tokens=options["max_new_tokens"], use_cache=True
    )
    texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return statistics.mean(is_right(text, row["answer"]) for text, row in zip(texts, rows, strict=True))


with tempfile.TemporaryDirectory() as scratch:
    train, generations = sums(folder / "train.jsonl"), options["generations"]
    config = trl.GRPOConfig(
        output_dir=scratch, per_device_train_batch_size=options["batch_size"] * generations, num_train_epochs=1,
        num_generations=generations, max_completion_length=options["max_new_tokens"], learning_rate=options["lr"],
        warmup_steps=options["warmup"], bf16=options["precision"] == "bf16", fp16=options["precision"] == "fp16",
        use_cpu=not torch.cuda.is_available(), save_strategy="no", disable_tqdm=True, logging_steps=1, seed=seed,
        **({"gradient_checkpointing": False} if setup == "tuned" else {}),
    )  # fmt: skip
    trainer = trl.GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(options["model"], dtype=torch.float32),
        reward,
        config,
        datasets.Dataset.from_list(train),
        peft_config=peft.LoraConfig(r=options["lora"], lora_alpha=2 * options["lora"], target_modules="all-linear"),
    )
    began = time.perf_counter()
    trainer.train()
    rate = len(train) * generations / (time.perf_counter() - began)
if test:
    quality = accuracy(trainer.model.merge_and_unload().eval(), trainer.processing_class, sums(Path(test[0])))
else:
    quality = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry][-1]
print(json.dumps({"rate": rate, "quality": quality}))

"""Prints the rows per second of TRL's SFTTrainer on an SFT split that nbtrain saved."""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import torch
from trl import SFTConfig, SFTTrainer

path, model, precision = sys.argv[1:]
texts = []
for row in map(json.loads, Path(path).read_text().splitlines()):
    turns = row["prompt"] if isinstance(row["prompt"], list) else [{"role": "user", "content": row["prompt"]}]
    turns.append({"role": "assistant", "content": row["chosen"]})
    texts.append(
        "".join(f"\n\n{'Human' if turn['role'] == 'user' else 'Assistant'}: {turn['content']}" for turn in turns)
    )

with tempfile.TemporaryDirectory() as scratch:
    # Its default of gradient checkpointing is turned off, since it costs time and we do without it too.
    config = SFTConfig(
        scratch, per_device_train_batch_size=8, num_train_epochs=1, max_length=512, bf16=precision == "bf16",
        use_cpu=not torch.cuda.is_available(), gradient_checkpointing=False, save_strategy="no", disable_tqdm=True,
    )  # fmt: skip
    config.model_init_kwargs = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    result = SFTTrainer(model, config, train_dataset=datasets.Dataset.from_dict({"text": texts})).train()
print(len(texts) / result.metrics["train_runtime"])

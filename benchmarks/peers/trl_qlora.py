"""QLoRA as TRL's guide has it: NF4 with double quantisation, adapters on every linear layer, gradient checkpointing."""

import json
import sys
import tempfile

import datasets
import peft
import torch
import transformers
import trl

model, length, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
on_gpu = torch.cuda.is_available()
rows = torch.randint(100, 30_000, (steps, length)).tolist()
with tempfile.TemporaryDirectory() as scratch:
    trainer = trl.SFTTrainer(
        model,
        args=trl.SFTConfig(
            scratch,
            per_device_train_batch_size=1,
            max_steps=steps,
            max_length=length,
            bf16=on_gpu,
            use_cpu=not on_gpu,
            save_strategy="no",
            disable_tqdm=True,
            model_init_kwargs={"dtype": torch.bfloat16},
        ),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        quantization_config=transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16 if on_gpu else torch.float32,
        ),
    )
    print("Loaded.", flush=True)
    metrics = trainer.train().metrics
print(json.dumps({"rate": steps * length / metrics["train_runtime"], "quality": metrics["train_loss"]}))

"""The usual captioning loop, which runs the frozen encoder on every batch. The decoder and the words are ours."""

import json
import os
import sys
import time
from pathlib import Path

import pandas as pd
import timm
import torch
from PIL import Image
from torch.nn import functional

from nbtrain.engines.caption.decoders import ShowAndTell
from nbtrain.engines.caption.words import END, START, Vocabulary, split_words

EPOCHS, BATCH, PADDING = 3, 32, -100

vocabulary = Vocabulary.load(Path(sys.argv[1]))
train, held = map(pd.read_parquet, sys.argv[2:4])
device, in_bf16 = "cuda" if torch.cuda.is_available() else "cpu", sys.argv[4] == "bf16"
torch.manual_seed(int(os.environ["SEED"]))
encoder = timm.create_model("resnet50", pretrained=True, num_classes=0).eval().to(device)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(encoder))
decoder = ShowAndTell(2048, len(vocabulary), 256, 512).to(device)


@torch.no_grad()
def features_of(rows: pd.DataFrame) -> torch.Tensor:
    pixels = torch.stack([transform(Image.open(path).convert("RGB")) for path in rows["image"]])
    return encoder(pixels.to(device))[:, None]


@torch.autocast(device, torch.bfloat16, enabled=in_bf16)
def word_losses(rows: pd.DataFrame, smoothing: float) -> torch.Tensor:
    ids = [torch.tensor([*vocabulary.ids(split_words(text)), END]) for text in rows["caption"]]
    labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=PADDING).to(device)
    logits = decoder(features_of(rows), functional.pad(labels[:, :-1].clamp(min=END), (1, 0), value=START))
    real = labels != PADDING
    return functional.cross_entropy(logits[real], labels[real], reduction="none", label_smoothing=smoothing)


decoder.centre(features_of(train.drop_duplicates("image")[:64]))
batches = [part for _ in range(EPOCHS) for part in torch.randperm(len(train)).split(BATCH)]
optimizer = torch.optim.AdamW(decoder.parameters(), 1e-3)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
began = time.perf_counter()
for part in batches:
    word_losses(train.iloc[part.numpy()], 0.1).mean().backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
rate = EPOCHS * len(train) / (time.perf_counter() - began)
decoder.eval()
with torch.no_grad():
    losses = torch.cat([word_losses(held[start : start + BATCH], 0) for start in range(0, len(held), BATCH)])
print(json.dumps({"rate": rate, "quality": float(losses.mean())}))

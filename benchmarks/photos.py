"""%finetune on a folder of photos with no flags, beside logistic regression on frozen encoders."""

import time
from pathlib import Path

import numpy as np
from common import DATA, main, report, report_text

import nbtrain

PHOTOS = DATA / "finetune/clothing_photos"


def _probe_accuracy(learned: np.ndarray, asked: np.ndarray, labels: list[list[str]]) -> float:
    """Its strength is chosen by five folds of the training photos."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    search = GridSearchCV(LogisticRegression(max_iter=1000), {"C": np.logspace(-3, 2, 6)}, cv=5)
    return float(search.fit(learned, labels[0]).score(asked, labels[1]))


def _resnet_vectors(files: list[Path]) -> np.ndarray:
    import timm
    import torch
    from PIL import Image

    model = timm.create_model("hf-hub:timm/resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        return np.concatenate([model(prepare(Image.open(file).convert("RGB"))[None]).numpy() for file in files])


def clothing() -> None:
    began = time.monotonic()
    run = nbtrain.finetune(PHOTOS, fresh=True).wait()
    report("minutes, with the test photos", (time.monotonic() - began) / 60, most=10)
    report_text("accuracy out of fold", f"{run.metrics['accuracy']:.3f}")
    sides = [sorted(PHOTOS.glob(f"{side}/*/*")) for side in ("train", "test")]
    labels = [[file.parent.name for file in files] for files in sides]
    resnet, own = (_probe_accuracy(*map(encode, sides), labels) for encode in (_resnet_vectors, run.embed))
    name = f"test accuracy (logistic regression on ResNet-50 {resnet:.3f}, and on our frozen encoder {own:.3f})"
    report(name, run.metrics["test_accuracy"], least=max(resnet + 0.02, own))


if __name__ == "__main__":
    main(clothing)

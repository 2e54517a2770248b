"""The demo notebooks with their training cut short. Other tests show that the engines learn."""

import os
from pathlib import Path

import nbformat

FOLDER = Path(__file__).parents[2] / "demo_notebooks"
SHORTER = {
    "caption.ipynb": {"--image-size 256 --limit 100 --epochs 2": "--image-size 64 --limit 8 --max-steps 1"},
    "columns.ipynb": {"--epochs 3": "--limit 100 --max-steps 2"},
    "finetune.ipynb": {
        "--epochs 6": "--max-steps 10 --eval-every 10",
        "--epochs 2": "--max-steps 2 --eval-every 2",
        "--limit 160 --epochs 1": "--limit 20 --max-steps 1",
    },
    "grpo.ipynb": {"--episodes 512 --eval 0.016": "--episodes 32 --eval 0.002 --model EleutherAI/pythia-14m"},
    "nmt_compress.ipynb": {"--max-steps 600": "--max-steps 60 --eval-every 60", "--eval 0.04": "--eval 0.005"},
    "photos.ipynb": {"%finetune sample:shapes": "%finetune sample:shapes --limit 24"},
    "search.ipynb": {"--epochs 2": "--limit 60 --max-steps 2", "--limit 200 --epochs 1": "--limit 40 --max-steps 2"},
    "quickstart.ipynb": {"--limit 1500": "--limit 200 --max-steps 2"},
    "widedeep.ipynb": {"--show-slot ad": "--show-slot ad --epochs 1", "--epochs 3": "--epochs 0.3"},
    "recommend.ipynb": {"run = %widedeep sample:viewings": "run = %widedeep sample:viewings --epochs 1"},
    "rlhf.ipynb": {"--episodes 512": "--episodes 32 --limit 100"},
}


def demo(name):
    text = (FOLDER / name).read_text()
    for flags, fewer in () if os.environ.get("WHOLE_DEMOS") else SHORTER.get(name, {}).items():
        assert flags in text
        text = text.replace(flags, fewer)
    return nbformat.reads(text, as_version=4)

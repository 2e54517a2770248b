"""Take the manual's pictures of a panel, a click model, a playground and the sidebar, in a real JupyterLab.

Give a folder to keep the runs in, so that a second try does not train them again.
"""

import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parents[1]
CELLS = (
    "teller = %finetune sample:fables --model distilbert/distilgpt2 --block-size 64 --max-steps 25 --no-panel --wait",
    "clicks = %widedeep sample:clicks --label clicked --wait",
    "run = %finetune sample:reviews --model sentence-transformers/all-MiniLM-L6-v2 --wait",
    "teller.playground()",
)


def take(page: Any) -> None:
    def picture(name: str, part: Any) -> None:
        page.wait_for_timeout(1500)
        part.screenshot(path=PROJECT / "docs" / "images" / f"{name}.png")

    page.add_style_tag(content=".Toastify { display: none }")
    page.set_default_timeout(400_000)
    clicks, reviews, playground = (page.locator(".jp-Notebook .nbt:visible").nth(number) for number in range(3))
    playground.get_by_role("textbox").fill("Once a fox")
    playground.get_by_role("button", name="Generate").click()
    playground.get_by_role("button", name="Pin", exact=True).click(trial=True)
    picture("playground", playground)
    clicks.get_by_role("tab", name="Samples").click()
    picture("widedeep", clicks)
    reviews.get_by_role("tab", name="Metrics").click()
    picture("panel", reviews)
    page.set_viewport_size({"width": 1400, "height": 760})
    page.get_by_role("tab", name="Training runs").click()
    page.get_by_role("button", name="reviews-1", exact=True).click()
    page.locator("[id^=nbtrain-run-]").get_by_role("tab", name="Embeddings").click()
    picture("sidebar", page)


def main() -> None:
    sys.path.append(str(PROJECT / "tests" / "support"))
    from lab import notebook_page

    with tempfile.TemporaryDirectory() as scratch, chdir(sys.argv[1] if sys.argv[1:] else scratch):
        os.environ["XDG_STATE_HOME"] = str(Path.cwd())
        with notebook_page(*CELLS, path="reviews.ipynb") as page:
            take(page)


if __name__ == "__main__":
    main()

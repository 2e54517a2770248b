"""A panel and a playground through a restart, a reload, Run All and a deleted run."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import easy, until
from lab import command, evaluate, kernel_is, notebook_page, pasted, restart, save
from playwright.sync_api import expect

import nbtrain

pytestmark = pytest.mark.browser


def steps_shown(panel):
    return int(re.search(r"([\d,]+) of", panel.locator(".nbt-facts").inner_text())[1].replace(",", ""))


@pytest.mark.wide
def test_nothing_stale_is_shown_as_live(bert):
    easy().to_csv("data.csv", index=False)
    line = f'job = %finetune data.csv --model "{bert}" --max-steps 1000000 --eval-every 100 --patience 0 --lr 3e-3'
    with notebook_page(f"{line} --warmup 0 --name live", "job.playground()") as page:
        views = page.locator(".jp-Notebook .nbt:visible")
        panel, playground = views.first, views.nth(1)
        box, answer, status = (
            playground.get_by_role("textbox"),
            playground.locator(".nbt-headline"),
            panel.locator(".nbt-status"),
        )
        expect(panel.locator("figcaption", has_text="accuracy")).to_contain_text("1 at step")
        box.fill("the soup was fine")
        expect(answer).to_contain_text("food")
        expect(playground.locator(".nbt-request")).to_contain_text(re.compile(r"step [\d,]+, still training"))
        box.fill("")
        expect(answer).to_be_hidden()
        box.fill("the soup was fine")
        expect(answer).to_be_visible()

        restart(page)
        expect(playground.get_by_role("alert")).to_contain_text("The kernel has gone")
        expect(answer).to_be_hidden()
        expect(box).to_be_disabled()
        reached = steps_shown(panel)
        until(lambda: steps_shown(panel) > reached)
        panel.get_by_role("button", name="Stop").click()
        expect(status).to_have_text("stopped")
        panel.get_by_role("tab", name="Samples").click()
        best = nbtrain.open_run("live").predict(["the soup"]).attrs["step"]
        expect(panel.locator(".nbt-steps output").first).to_have_text(f"{best:,} the model you get")

        command(page, "notebook:run-all-cells")
        expect(status).to_have_text("running")
        box.fill("the winter was fine")
        expect(answer).to_contain_text("weather")
        expect(views).to_have_count(2)

        save(page)
        page.reload()
        expect(status).to_have_text("running")
        panel.get_by_role("button", name="Stop").click()
        until(lambda: save(page) or "live: stopped" in Path("test.ipynb").read_text())
        box.fill("the soup was fine")
        expect(playground.locator(".nbt-request")).to_contain_text("From the best checkpoint, step")

        shutil.rmtree(nbtrain.open_run("live").path)
        expect(status).to_have_text("deleted")
        expect(panel.get_by_role("button", name="Resume")).to_be_hidden()
        expect(playground.get_by_role("alert")).to_contain_text("deleted")
        expect(answer).to_be_hidden()


@pytest.mark.wide
def test_a_reload_while_a_cell_waits_leaves_a_panel_and_one_stop_for_a_sweep(bert):
    line = f'group = %sweep finetune sample:reviews --model "{bert}" --max-steps 1000000 --patience 0 --name s'
    with notebook_page(f"{line} --over lr=1e-3,2e-3,3e-3 --wait") as page:
        panel = page.locator(".jp-Notebook .nbt:visible")
        expect(panel.locator('[data-series="s-1"]').first).to_be_attached()
        expect(panel.get_by_role("columnheader")).to_have_text(["name", "status", "lr"])
        expect(page.locator(".nbtrain-status")).to_have_text(re.compile(r"s-1 \d+% and 2 more"))
        page.on("dialog", lambda dialog: dialog.accept())
        page.reload()  # Nothing was saved, and the kernel is busy.
        panel.get_by_role("button", name="Stop all").click()
        expect(panel.locator(".nbt-runs .nbt-hint")).to_have_text(["stopped"] * 3)
        assert nbtrain.open_run("s-3").history.empty
        shutil.rmtree(nbtrain.open_run("s-2").path)
        expect(panel.locator(".nbt-runs .nbt-hint")).to_have_text(["stopped", "deleted", "stopped"])
        until(lambda: save(page) or "iVBORw0KGgo" in Path("test.ipynb").read_text())  # How a PNG begins.
        page.wait_for_function(kernel_is("idle"))
        assert evaluate(page, "group.panel()._header['runs'][1]['status']") == "'deleted'"


@pytest.mark.wide
def test_the_shown_code_asks_the_model_that_answered(gpt2):
    line = f'job = %finetune sample:fables --model "{gpt2}" --block-size 64 --lr 1e-2 --max-steps 1000000 --patience 0'
    stop = "import time\nwhile job.history['step'].max() < 150 or job.history.empty: time.sleep(0.1)\njob.stop()"
    with notebook_page(f"{line} --eval-every 100 --no-panel", stop, "job.playground()") as page:
        playground = page.locator(".jp-Notebook .nbt")
        playground.get_by_role("button", name="Show code").click()
        playground.get_by_role("textbox").fill("Once a")
        expect(playground.locator(".nbt-code")).to_contain_text('generate("Once a"')
        playground.get_by_role("button", name="Generate").click()
        playground.get_by_role("button", name="Pin", exact=True).click()
        expect(playground.locator(".nbt-pin")).to_contain_text(re.compile(r"best checkpoint, step \d+00"))
        text = playground.locator(".nbt-outputs p").text_content()
        assert pasted(page, playground.locator(".nbt-code").inner_text(), "'Once a' + {}") == repr(text)

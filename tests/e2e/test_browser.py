import base64
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
from demos import demo
from helpers import HOSTILE, easy, until
from lab import command, evaluate, kernel_is, notebook_page, pasted, save
from PIL import Image
from playwright.sync_api import expect

import nbtrain

pytestmark = pytest.mark.browser


def test_the_panel_from_first_point_to_reopened_notebook(bert):
    easy((HOSTILE, "weather")).assign(text=lambda frame: frame["text"] + " <script>window.hacked=1</script>").rename(
        columns={"label": f"{HOSTILE} $x$"}
    ).to_csv("data.csv", index=False)
    line = f'run = %finetune data.csv --model "{bert}" --max-steps 1000000 --eval-every 200 --patience 0 --lr 3e-3'
    line += " --warmup 0 --name live --no-panel"
    with notebook_page(line, "panel = run.panel(); panel", "run.wait()", "run.playground()") as page:
        panel = page.locator(".jp-Notebook .nbt").first
        expect(panel.locator("code").first).to_contain_text(f'--label "{HOSTILE} $x$"')
        curve = panel.locator('[data-series="train_loss"]')
        expect(curve).to_have_attribute("d", re.compile("L"))
        points = curve.get_attribute("d").count("L")
        until(lambda: curve.get_attribute("d").count("L") > points + 4)
        panel.locator("svg").first.hover()
        expect(panel.get_by_role("tooltip").first).to_contain_text(re.compile(r"train_loss .* at step \d+"))
        expect(page.locator(".jp-Notebook .nbt:visible")).to_have_count(1)

        # All of this happens while a cell blocks the kernel.
        assert page.evaluate(kernel_is("busy"))
        panel.get_by_role("tab", name="Data").click()
        expect(panel.get_by_role("cell", name=HOSTILE)).to_be_visible()
        page.keyboard.press("ArrowLeft")
        expect(panel.get_by_role("tab", name="Embeddings")).to_have_attribute("aria-selected", "true")
        page.route("**/nbtrain/api/**", lambda route: route.abort())
        panel.get_by_role("button", name="Stop").click()
        expect(panel.get_by_role("alert")).to_contain_text("The kernel is busy")
        page.unroute("**/nbtrain/api/**")
        panel.get_by_role("button", name="Stop").click()
        expect(panel.locator(".nbt-status")).to_have_text("stopped")
        page.wait_for_function(kernel_is("idle"))

        rows = nbtrain.open_run("live").predictions
        panel.get_by_role("searchbox").fill("soup")
        until(
            lambda: (
                evaluate(page, "list(panel.selection.index)")
                == str(rows.index[rows["text"].str.contains("soup")].tolist())
            )
        )
        box = panel.locator(".nbt-map").bounding_box()
        page.mouse.move(box["x"] + 1, box["y"] + 1)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"], box["y"] + box["height"])
        page.mouse.up()
        until(lambda: evaluate(page, "len(panel.selection)") == "19")

        panel.get_by_role("tab", name="Samples").click()
        panel.get_by_title("labelled weather and predicted as weather").click()
        until(
            lambda: (
                evaluate(page, "list(panel.selection.index)") == str(rows.index[rows["truth"] == "weather"].tolist())
            )
        )
        expect(panel.locator(".nbt-chosen")).to_have_attribute("title", re.compile("weather and predicted as weather"))
        assert (
            pasted(page, panel.locator(".nbt-selected pre").inner_text(), "set({}['text'].str.contains('soup'))")
            == "{False}"
        )
        trained = panel.locator(".nbt-style-matrix").inner_text()
        panel.get_by_role("slider", name="Training step").fill("0")
        expect(panel.locator(".nbt-style-matrix")).not_to_have_text(trained, use_inner_text=True)

        panel.get_by_role("tab", name="Attention").click()
        panel.get_by_title("Layer 2, head 1").click()
        panel.locator(".nbt-token").nth(1).hover()
        expect(panel.get_by_text(re.compile(r"^the attends to .*%"))).to_be_visible()

        playground = page.locator(".jp-Notebook .nbt:visible").last
        playground.get_by_role("textbox").fill(f"the winter was fine {HOSTILE}")
        expect(playground.locator(".nbt-headline")).to_be_visible()
        playground.get_by_role("textbox").fill("the soup was fine <script>window.hacked=1</script>")
        expect(playground.locator(".nbt-headline")).to_contain_text(f"{HOSTILE}, confidence ")

        panel.get_by_role("button", name="Resume").click()
        expect(panel.locator(".nbt-status")).to_have_text("running")
        panel.get_by_role("button", name="Stop").click()
        expect(panel.locator(".nbt-status")).to_have_text("stopped")
        until(lambda: save(page) or "live: stopped" in Path("test.ipynb").read_text())
        assert page.evaluate("window.hacked") is None
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        shutil.rmtree("nbtrain_runs")  # As for someone who was sent the notebook.
        page.reload()
        summary = page.locator(".nbtrain-summary").first
        expect(page.locator(".nbtrain-picture-output img").first).to_be_visible()
        expect(summary).to_contain_text("%runs show live")
        expect(page.get_by_text("model not found").first).to_be_attached()
        expect(page.get_by_text("model not found").first).to_be_hidden()
        assert page.evaluate("window.hacked") is None
    nbformat.validate(nbformat.read("test.ipynb", as_version=4))
    assert Path("test.ipynb").stat().st_size < 100_000


@pytest.mark.wide
def test_the_decoding_playground(gpt2):
    line = f'run = %finetune sample:fables --model "{gpt2}" --block-size 64 --lr 1e-2 --max-steps 150 --no-panel --wait'
    with notebook_page(line, "run.playground()") as page:
        playground = page.locator(".jp-Notebook .nbt")
        output, choices = playground.locator(".nbt-outputs"), playground.locator(".nbt-distribution")

        def slider(name):
            return playground.get_by_role("slider", name=name, exact=True)

        def finished_text():
            expect(playground.get_by_role("button", name="Pin", exact=True)).to_be_enabled()
            return output.locator("p").first.text_content()

        playground.get_by_role("textbox").fill("Once a")
        playground.get_by_role("button", name="Generate").click()
        first = finished_text()
        playground.get_by_role("button", name="Show code").click()
        assert pasted(page, playground.locator(".nbt-code").inner_text(), "'Once a' + {}") == repr(first)
        playground.get_by_role("button", name="Pin", exact=True).click()
        expect(playground.locator(".nbt-pin")).to_contain_text("finished model")
        playground.locator(".nbt-generated").first.hover()
        expect(playground.get_by_role("tooltip")).to_contain_text("%")

        slider("Temperature").fill("2")
        assert finished_text() != first
        assert playground.locator(".nbt-pin p").text_content() == first

        # The browser's cut agrees with transformers' own.
        slider("Top-k").fill("12")
        slider("Top-p").fill("0.6")
        finished_text()
        kept = evaluate(
            page,
            "(lambda model, ids: int(model.generate(**ids, do_sample=True, temperature=2.0, top_k=12, "
            "top_p=0.6, max_new_tokens=1,"
            " output_scores=True, return_dict_in_generate=True).scores[0].isfinite().sum()))(run.load(), "
            "__import__('transformers')"
            f".AutoTokenizer.from_pretrained({gpt2!r})('Once a', return_tensors='pt', return_token_type_ids=False))",
        )
        expect(choices).to_contain_text(f"{kept} kept")

        playground.get_by_role("button", name="Beam").click()
        slider("Sequences").fill("3")
        finished_text()
        expect(output.locator("p")).to_have_count(3)
        playground.get_by_text("Attention", exact=True).click()
        expect(playground.locator(".nbt-token")).to_have_text(["Once", "a"])

        playground.get_by_role("textbox").fill("Once a fox")
        expect(output).to_be_hidden()
        expect(choices).to_be_hidden()
        playground.get_by_role("button", name="Generate").click()
        finished_text()
        slider("Max new tokens").fill("400")
        expect(playground.locator(".nbt-request")).to_contain_text("lower max_new_tokens")

        expect(choices).to_be_hidden()
        slider("Max new tokens").fill("8")
        finished_text()

        # With the kernel blocked, the chart still follows its sliders.
        page.evaluate(
            "void jupyterapp.shell.currentWidget.sessionContext.session.kernel.requestExecute({code: "
            "'__import__(\"time\").sleep(99)'})"
        )
        playground.get_by_role("button", name="Sampling").click()
        slider("Top-k").fill("1")
        expect(choices).to_contain_text("1 kept")
        expect(playground.locator(".nbt-request")).to_contain_text("The kernel is busy")
        command(page, "notebook:interrupt-kernel")


@pytest.mark.wide
def test_the_chat_records_preferences_that_rlhf_accepts(gpt2):
    reward = "words = {'e'}\ndef reward(prompts, replies): return [sum(c in words for c in reply) for reply in replies]"
    line = (
        f'run = %rlhf sample:preferences --limit 200 --model "{gpt2}" --reward reward --max-new-tokens 8 --sft-lr 1e-2'
    )
    with notebook_page(reward, line, "run.wait(); chat = run.playground(); chat") as page:
        panel, chat = page.locator(".jp-Notebook .nbt").first, page.locator(".jp-Notebook .nbt:visible").nth(1)
        expect(panel.locator(".nbt-stage-done")).to_have_text(["sft", "ppo"])
        panel.get_by_role("tab", name="Data").click()
        expect(panel.locator("mark").last).to_contain_text("<|endoftext|>")

        chat.get_by_role("combobox", name="Model").select_option("sft")
        chat.get_by_label("Two replies").check()
        for message in (HOSTILE, "And then?"):
            chat.get_by_role("textbox").fill(message)
            page.keyboard.press("Enter")
            chat.get_by_role("button", name="Prefer this").last.click()
        expect(chat.locator(".nbt-bubble")).to_have_count(4)
        kept = chat.locator(".nbt-bubble").nth(1).text_content().strip()
        until(lambda: evaluate(page, "len(chat.preferences)") == "2")
        assert evaluate(page, "chat.preferences['prompt'][1][1]['content'] == chat.preferences['chosen'][0]") == "True"
        assert evaluate(page, "chat.preferences['chosen'][0]") == repr(kept)
        assert (
            evaluate(
                page,
                "__import__('nbtrain').rlhf(chat.preferences, stages='dpo', eval='sample:preferences', "
                "check=True).train_rows",
            )
            == "2"
        )
        toolbar = chat.get_by_role("button", name="Send").bounding_box()
        for verdict, marks in [("Undo", 1), ("Both bad", 2), ("Undo", 1), ("Tie", 2)]:
            chat.get_by_role("button", name=verdict).click()
            expect(chat.get_by_text(f"{marks} saved")).to_be_visible()
            assert chat.get_by_role("button", name="Send").bounding_box() == toolbar
        assert evaluate(page, "run.playground().marks['verdict'].tolist()") == "['second', 'tie']"
        assert pasted(page, chat.locator(".nbt-marks pre").inner_text(), "len({})") == "1"
        chat.get_by_role("button", name="Undo").click()
        expect(chat.get_by_text("1 saved")).to_be_visible()
        chat.get_by_role("button", name="Prefer this").last.focus()
        for _ in range(2):  # A reply is one stop, however many tokens it has.
            page.keyboard.press("Shift+Tab")
        expect(chat.get_by_role("button", name="Prefer this").first).to_be_focused()
        said = chat.locator(".nbt-bubble").all_text_contents()
        save(page)
        page.reload()
        expect(chat.locator(".nbt-bubble")).to_have_text(said)
        expect(chat.get_by_role("button", name="Tie")).to_be_visible()
        chat.get_by_role("combobox", name="Model").select_option("sft")
        chat.get_by_role("button", name="Clear").click()
        expect(chat.locator(".nbt-bubble")).to_have_count(0)
        chat.get_by_label("Beside base").check()
        chat.get_by_role("textbox").fill("How?")
        page.keyboard.press("Enter")
        expect(chat.get_by_role("button", name="Send")).to_be_enabled()
        for variant in ("base", "sft"):
            expect(chat.locator(f".nbt-bubble[data-model={variant}]")).not_to_be_empty()
        assert page.evaluate("window.hacked") is None


@pytest.mark.wide
def test_pointing_at_a_word_lights_up_the_image(resnet):
    Image.new("RGBA", (300, 200), "red").save("upload.png")
    Path("broken.png").write_text("not a picture")
    line = f'run = %caption sample:scenes --encoder "{resnet}" --limit 100 --hidden-size 32'
    line += " --max-steps 60 --lr 1e-2 --wait"
    with notebook_page(line, "run.playground()") as page:
        panel, playground = page.locator(".jp-Notebook .nbt").first, page.locator(".jp-Notebook .nbt:visible").nth(1)
        expect(panel.locator(".nbt-status")).to_have_text("done")
        panel.get_by_role("tab", name="Samples").click()
        expect(panel.locator(".nbt-cards img:visible")).to_have_count(8)
        panel.get_by_role("tab", name="Attention").click()
        veil, words = panel.locator(".nbt-veil"), panel.locator(".nbt-queries .nbt-token")
        expect(veil).to_be_hidden()
        words.nth(2).hover()
        expect(veil).to_be_visible()
        darkness = veil.evaluate(
            "c => [...c.getContext('2d').getImageData(0, 0, c.width, c.height).data].filter((_, n) => n % 4 === 3)"
        )
        frames = nbtrain.open_run("scenes-1").panel()._attention["frames"]
        example = next(frame for frame in frames if frame.get("kept") == "finally")["examples"][0]
        weights = (
            np.frombuffer(base64.b64decode(example["weights"]), np.uint8).reshape(example["shape"])[0, 0, 2] ** 2.0
        )
        assert darkness == pytest.approx(255 * 0.85 * (1 - weights / weights.max()), abs=1) and max(darkness) > 0

        expect(playground.locator(".nbt-headline")).to_contain_text("a ")
        before = playground.locator(".nbt-scene img:visible").get_attribute("src")
        playground.get_by_label("Upload an image").set_input_files("broken.png")
        expect(playground.get_by_role("alert")).to_contain_text("cannot read broken.png")
        expect(playground.locator(".nbt-headline")).to_be_hidden()
        playground.get_by_label("Upload an image").set_input_files("upload.png")
        expect(playground.get_by_text("sees only the middle")).to_be_visible()
        expect(playground.locator(".nbt-scene img:visible")).not_to_have_attribute("src", before)


@pytest.mark.wide
def test_the_translators_demo_and_two_variants_side_by_side():
    with notebook_page(*(cell.source for cell in demo("nmt_compress.ipynb").cells if cell.cell_type == "code")) as page:
        panel, playground = page.locator(".jp-Notebook .nbt").first, page.locator(".jp-Notebook .nbt:visible").nth(1)
        expect(panel.locator(".nbt-status")).to_have_text(re.compile("done|failed"), timeout=550_000)
        run = nbtrain.open_run("orders-1").wait()
        smallest, sentence = run.variants.index[-1], "We must send forty two red lamps to Vienna."
        expect(panel.get_by_role("cell", name=smallest, exact=True).first).to_be_visible()
        expect(panel.get_by_role("img", name="BLEU by sentences a second in CTranslate2")).to_be_visible()

        playground.get_by_role("combobox", name="Right").select_option(smallest)
        playground.get_by_role("textbox").fill(sentence)
        expected = [run.predict([sentence], variant=name)["prediction"].iloc[0] for name in ("base", smallest)]
        assert expected[0]
        expect(playground.locator(".nbt-pin .nbt-output")).to_have_text(expected)
        expect(playground.locator(".nbt-pin .nbt-hint").last).to_contain_text(smallest)
        expect(page.locator('[data-mime-type="application/vnd.jupyter.error"]')).to_have_count(0)

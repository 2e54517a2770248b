"""Layouts in which data could be lost or shifted: each is read rightly, or is refused at its place."""

from pathlib import Path

import pandas as pd
import pytest
from checks import json_lines, text_file, without_helper_process  # noqa: F401 - a fixture
from in_process import InProcess
from PIL import Image

import nbtrain
from nbtrain import InputError
from nbtrain.api.functions import checked
from nbtrain.data.reader import read_table
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.engines.registry import get_engine

THINGS = [f"{colour} {thing}" for colour in ("red", "blue", "old", "new") for thing in ("kite", "lamp", "desk", "bell")]
ASKED = [f"How do I mend a {thing}?" for thing in THINGS]
TOLD = [f"To mend a {thing}, glue the broken part." for thing in THINGS]


def read(path):
    return read_table(to_source(path), ReadHints()).frame


def examined(engine, data, **given):
    return checked(get_engine(engine), {"data": to_source(data), **given}, thorough=False)


def test_a_short_line_is_read_only_where_its_end_alone_can_be_missing():
    lines = ["user,item,price,note", *(f"{row},{'kite' if row % 2 else 'lamp'},{row}.5,ok" for row in range(30))]
    assert read(text_file("trimmed.csv", "\n".join([*lines, "7,kite,2.5"]))).iloc[-1].tolist() == [7, "kite", 2.5, ""]
    with pytest.raises(InputError, match="line 32: 3 fields, but the table has 4"):
        read(text_file("shifted.csv", "\n".join([*lines, "7,2.5,ok"])))
    broken = ["text,label", *(f"{text},{row % 2}" for row, text in enumerate(ASKED)), "How do I", "mend it?,1"]
    with pytest.raises(InputError, match="line 18: 1 field"):
        read(text_file("broken.csv", "\n".join(broken)))


def test_a_space_may_stand_in_a_tag_or_a_token_and_any_other_odd_line_is_refused():
    sentence = "Arlo -X- _ B-First Name\nlikes -X- _ O\nNew York -X- _ B-City\ntoo -X- _ O\n\n"
    assert read(text_file("tags.conll", sentence * 3)).iloc[0].tolist() == [
        ["Arlo", "likes", "New York", "too"],
        ["B-First Name", "O", "B-City", "O"],
    ]
    with pytest.raises(InputError, match="line 16: 'oh _ O' has 3 fields, and its neighbours 4"):
        read(text_file("odd.conll", sentence * 3 + "oh _ O\n"))


def test_a_blank_line_does_not_make_up_for_a_shift():
    for language, lines in (("en", [*ASKED[:5], "", *ASKED[5:]]), ("de", [*TOLD, ""])):
        text_file(f"train.{language}", "\n".join(lines) + "\n")
    with pytest.raises(InputError, match="drift apart near line 6"):
        nbtrain.nmt_compress("train", src="en", tgt="de", check=True)


def test_gettext_and_subtitles_are_pairs():
    entries = "".join(f'msgid "{one}"\nmsgstr "{other}"\n\n' for one, other in zip(ASKED, TOLD, strict=True))
    text_file("de.po", f'msgid ""\nmsgstr "Language: de\\n"\n\n{entries}#, fuzzy\nmsgid "Yes"\nmsgstr "Nein"\n')
    for language, texts in (("en", dict(enumerate(ASKED))), ("de", dict(list(enumerate(TOLD))[1:]))):
        cues = (f"{n}\n00:00:{n:02},000 --> 00:00:{n:02},900\n<i>{text}</i>\n\n" for n, text in texts.items())
        text_file(f"film.{language}.srt", "".join(cues))
    for data, first in (("de.po", 0), ("film", 1)):
        report = nbtrain.nmt_compress(data, src="en", tgt="de", check=True)
        assert report.examples[0] == f"en: {ASKED[first]} → de: ⟦{TOLD[first]}⟧"
        assert report.tables["Rows"]["dropped"].tolist() == [1]


def beir():
    Path("mending/qrels").mkdir(parents=True)
    json_lines([{"_id": f"d{n}", "title": "", "text": text} for n, text in enumerate(TOLD)], "mending/corpus.jsonl")
    json_lines([{"_id": f"q{n}", "text": text} for n, text in enumerate(ASKED)], "mending/queries.jsonl")
    for part, rows in (("train", range(16)), ("test", range(2))):
        judged = "".join(f"q{n}\td{n}\t1\nq{n}\td{15 - n}\t0\n" for n in rows)
        text_file(f"mending/qrels/{part}.tsv", f"query-id\tcorpus-id\tscore\n{judged}")
    return "mending"


PAIRS = list(zip(ASKED, TOLD, TOLD[::-1], strict=True))
SEARCHES = {
    "beir": (beir, 16),
    "numbered": (
        lambda: [{"anchor": a, "positive": b, "negative_1": c, "negative_2": ASKED[0]} for a, b, c in PAIRS],
        32,
    ),
    "some empty": (lambda: [{"query": a, "pos": [b], "neg": [c] * (len(a) % 2)} for a, b, c in PAIRS], 16),
    "objects": (
        lambda: [{"question": a, "positive_ctxs": [{"text": b}], "negative_ctxs": []} for a, b, _ in PAIRS],
        16,
    ),
    "wrapped": (lambda: [{"set": {"neg": [c], "pos": [b], "query": a}} for a, b, c in PAIRS], 16),
    "answer first": (lambda: [{"the answer": b, "the question": a} for a, b, _ in PAIRS], 16),
}


@pytest.mark.parametrize("layout", SEARCHES)
def test_every_query_is_kept_with_its_passage(layout, bert):
    make, rows = SEARCHES[layout]
    done = InProcess("finetune", {"data": make(), "task": "embed", "model": bert, "max_steps": 1}).train()
    assert done.metrics["train_rows"] + done.metrics["eval_rows"] == rows
    held = done.predictor().evaluation(done.options.data).rows
    assert set(zip(*(held[name] for name in done.options.text[:2]), strict=True)) == set(zip(ASKED, TOLD, strict=True))


def test_lists_of_sentences_under_source_and_target_are_summaries():
    rows = [{"target": [b, c], "source": [a, b]} for a, b, c in PAIRS]
    options = examined("finetune", rows)[0]
    assert (options.task, options.text, options.label) == ("seq2seq", ["source"], "target")


def test_a_prompt_keeps_its_body_and_its_options_also_in_an_export(gpt2, in_this_process):
    rows = [{"Question": a, "choices": ["glue", "tape"], "Body": b, "response": "A"} for a, b, _ in PAIRS]
    whole = f"{TOLD[0]}\n{ASKED[0]}\nA. glue\nB. tape"
    assert whole in nbtrain.rlhf(rows, model=gpt2, check=True).examples[0]
    run = nbtrain.rlhf(rows, model=gpt2, max_steps=1)
    for model in (run, nbtrain.open_model(run.export("out", check=False))):
        assert model.predict(rows[:1], max_new_tokens=4).equals(model.predict([whole], max_new_tokens=4))
        with pytest.raises(InputError, match="no column 'Body'"):
            model.predict([{"Question": ASKED[0]}])


def test_a_columns_name_says_its_role_before_its_position(bert):
    rows = pd.DataFrame({"TargetSentence": TOLD, "SourceSentence": ASKED})
    assert examined("nmt_compress", rows)[0].src == "SourceSentence"
    pairs = pd.DataFrame({"hypothesis": TOLD, "premise": ASKED, "label": [0, 1] * 8})
    assert examined("finetune", pairs, model=bert)[0].text == ["premise", "hypothesis"]


def test_keys_that_count_lettered_options_are_asked_about():
    rows = [{"question": a, "choices": ["glue", "tape"], "answer": len(a) % 2} for a in ASKED]
    with pytest.raises(InputError, match="offered by letter, and answer holds numbers"):
        examined("rlhf", rows, reward=["exact:answer"])


def test_other_text_beside_a_prompt_is_asked_about():
    rows = [{"problem": a, "hint": b, "solution": c, "response": "Glue it."} for a, b, c in PAIRS]
    with pytest.raises(InputError, match=r"text in hint\. .* --prompt problem,hint\. If not, add --prompt problem\."):
        examined("rlhf", rows)
    assert examined("rlhf", rows, prompt="problem")[1].unused == ["hint", "solution"]
    assert examined("rlhf", rows, prompt="hint,problem")[1].unused == ["solution"]


def test_each_reply_about_an_image_is_a_row():
    turns = [("user", "<image>What is it?"), ("assistant", "a dot"), ("user", "Is it red?"), ("assistant", "yes")]
    for number in range(12):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(f"{number}.png")
    messages = [{"role": role, "content": content} for role, content in turns]
    json_lines([{"messages": messages, "images": [f"{number}.png"]} for number in range(12)], "chat.jsonl")
    rows = examined("caption", "chat.jsonl")[0].data.frame
    assert len(rows) == 24 and rows[["prompt", "caption"]][:2].to_numpy().tolist() == [
        ["What is it?", "a dot"],
        ["Is it red?", "yes"],
    ]
    options, findings = examined("caption", "chat.jsonl", decoder="attention")
    assert set(options.data.frame["caption"]) == {"a dot"} and "left out 12 later turns" in " ".join(findings.warnings)
    asked = pd.DataFrame({"image": rows["image"], "instruction": rows["prompt"], "output": rows["caption"]})
    assert "does not read instruction" in " ".join(examined("caption", asked, decoder="attention")[1].warnings)

"""Files are read for what they mean, and `--check` shows it."""

import json

import datasets
import openpyxl
import pandas as pd
import pytest
from checks import json_lines, text_file, told, without_helper_process  # noqa: F401

import nbtrain
from nbtrain import InputError

ROWS = [(f"the soup was fine {n}", ("good", "bad")[n % 2]) for n in range(20)]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
SENTENCES = [[("Mira", "B-PER"), ("left", "O"), (f"Town{n}", "B-LOC")] for n in range(20)]


@pytest.fixture
def check(bert):
    return lambda data, **options: nbtrain.finetune(data, check=True, **{"model": bert, **options})


def rows_of(findings):
    return findings.train_rows + findings.eval_rows


def classes_of(findings):
    return findings.tables["Labels"]["label"].tolist()


def label_studio(data, values, kind):
    tasks = [
        {
            "data": {"text": text},
            "annotations": [{"result": [{"from_name": "x", "type": kind, "value": v} for v in row]}],
        }
        for text, row in zip(data, values, strict=True)
    ]
    return text_file("export.json", json.dumps(tasks))


def class_folders():
    for number, (text, label) in enumerate(sorted(ROWS, key=lambda row: row[1])):
        text_file(f"reviews/{label.replace('good', 'also-good')}/{number:02}.txt", text)
    return "reviews"


def merged_cells():
    book = openpyxl.Workbook()
    for row in [("text", "label"), *ROWS[::2], *ROWS[1::2]]:
        book.active.append(row)
    book.active.merge_cells("B2:B11")
    book.active.merge_cells("B12:B21")
    book.save("merged.xlsx")
    return "merged.xlsx"


LABELLED = {
    "fasttext": lambda: text_file("a.txt", "".join(f"__label__{label} {text}\n" for text, label in ROWS)),
    "doccano": lambda: json_lines({"text": text, "label": [label]} for text, label in ROWS),
    "printed lists": lambda: text_file("a.csv", FRAME.assign(label=[[row[1]] for row in ROWS]).to_csv(index=False)),
    "prodigy": lambda: json_lines({"text": text, "accept": [label], "answer": "accept"} for text, label in ROWS),
    "label studio": lambda: label_studio(FRAME["text"], [[{"choices": [label]}] for _, label in ROWS], "choices"),
    "merged cells": merged_cells,
    "folders": class_folders,
}


@pytest.mark.parametrize("name", LABELLED)
def test_labelled_exports_train_a_classifier(check, name):
    findings = check(LABELLED[name]())
    assert "--task classify" in findings.choices
    assert (rows_of(findings), len(classes_of(findings))) == (20, 2)
    assert findings.examples[0].endswith("good⟧")


def blocks(name, line, head=""):
    lines = ("".join(line.format(n=n, word=w, tag=t) + "\n" for n, (w, t) in enumerate(s, 1)) for s in SENTENCES)
    return text_file(name, "".join(f"{head}{block}\n" for block in lines))


def spans(make):
    return [(f"Mira left Town{n}", [make(0, 4, "PER"), make(10, 14 + len(str(n)), "LOC")]) for n in range(20)]


TAGGED = {
    "numbered words": lambda: blocks("a.txt", "{n} {word} {tag}"),
    "a nested column": lambda: blocks("a.tsv", "{n}\t{word}\t{tag}\tO"),
    "phrases before entities": lambda: blocks("a.conll", "{word} NN B-NP {tag}"),
    "tags first": lambda: blocks("a.bio", "{tag}\t{word}"),
    "conllu": lambda: blocks("a.conllu", "{n}\t{word}\t_\tX\t_\t_\t0\tdep\t_\tNER={tag}", "# text = x\n"),
    "doccano": lambda: json_lines({"text": text, "label": found} for text, found in spans(lambda *span: span)),
    "prodigy": lambda: json_lines(
        {"text": text, "spans": found, "answer": "accept"}
        for text, found in spans(lambda start, end, label: {"start": start, "end": end, "label": label})
    ),
    "label studio": lambda: label_studio(
        *zip(*spans(lambda start, end, label: {"start": start, "end": end, "labels": [label]}), strict=True), "labels"
    ),
    "a word a row": lambda: pd.DataFrame(
        [(n, *word) for n, sentence in enumerate(SENTENCES) for word in sentence],
        columns=["sentence_id", "word", "tag"],
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_tagged_exports_train_a_tagger(check, name):
    findings = check(TAGGED[name]())
    assert (rows_of(findings), findings.examples[1]) == (20, "Mira left Town1 → ⟦B-PER O B-LOC⟧")


def test_conll_columns_are_shown_and_open_to_a_flag(check):
    findings = check(name := blocks("a.txt", "{n} {word} NN {tag}"))
    assert "tokens are column 2 and the tags column 4" in told(findings)
    assert findings.unused == ["column1", "column3"]
    assert check(name, label="column3").examples[0] == "Mira left Town0 → ⟦NN NN NN⟧"


def test_tags_with_no_prefix_are_tags(check):
    name = text_file("a.txt", "".join(f"Mira NOUN\nleft VERB\n{n} NUM\n\n" for n in range(20)))
    assert check(name).examples[0] == "Mira left 0 → ⟦NOUN VERB NUM⟧"


def test_a_span_outside_its_text_is_refused(check):
    with pytest.raises(InputError, match=r"row 0: \[0, 99, 'PER'\] is not a span"):
        check(json_lines({"text": text, "label": [[0, 99, "PER"]]} for text, _ in ROWS))


@pytest.mark.parametrize(
    ("column", "value", "reason"),
    [
        ("label", "#N/A", "with the spreadsheet error #N/A in label"),
        ("text", "#NAME?", "with the spreadsheet error #NAME? in text"),
        ("label", "-1", "labelled -1"),
        ("label", "-", "labelled -,"),
        ("answer", "reject", "whose answer is reject or ignore"),
    ],
)
def test_marked_rows_are_left_out_and_counted(check, column, value, reason):
    frame = FRAME.assign(answer="accept")
    frame.loc[[0, 5], column] = value
    findings = check(text_file("a.csv", frame.to_csv(index=False)))
    assert (rows_of(findings), classes_of(findings)) == (18, ["bad", "good"])
    assert f"dropped 2 rows {reason}" in told(findings)


@pytest.mark.parametrize("labels", [(-1, 7), (-1, 0, 1), (-2, -1, 0, 1, 2)])
def test_minus_one_is_a_class_among_two_or_on_a_signed_scale(check, labels):
    findings = check(FRAME.assign(label=[labels[n % len(labels)] for n in range(20)]))
    assert classes_of(findings) == list(map(str, labels))


def test_an_untagged_word_does_not_get_the_last_name(check):
    names = datasets.List(datasets.ClassLabel(names=["O", "B-PER", "B-LOC"]))
    rows = datasets.Dataset.from_dict(
        {"tokens": [["Mira", "left", f"{n}"] for n in range(20)], "tags": [[1, -1, 0]] * 20}
    )
    rows.cast_column("tags", names).to_parquet("a.parquet")
    for data in (rows.cast_column("tags", names), "a.parquet"):
        assert check(data).examples[0] == "Mira left 0 → ⟦B-PER _ O⟧"


def test_one_bad_cell_does_not_change_the_task(check):
    def ratings(cell):
        return text_file("a.csv", FRAME.assign(label=[cell, *(n / 2 for n in range(19))]).to_csv(index=False))

    findings = check(ratings("#DIV/0!"))
    assert ("--task regress" in findings.choices, rows_of(findings)) == (True, 19)
    with pytest.raises(InputError, match="row 0, column label: 'soon' is not a finite number"):
        check(ratings("soon"))


@pytest.mark.parametrize("both", ["good|bad", "bad#good", "['good', 'bad']", '{"choices": ["good", "bad"]}'])
def test_several_labels_are_read_as_such(check, both):
    findings = check(FRAME.assign(label=[both, "good", "bad", "good"] * 5))
    assert ("--task multilabel" in findings.choices, classes_of(findings)) == (True, ["bad", "good"])
    assert findings.examples[0].endswith("⟦bad, good⟧")


def test_a_classifier_refuses_lists_of_labels(check):
    with pytest.raises(InputError, match=r"holds several labels in a row.*--task multilabel"):
        check(FRAME.assign(label=[["good", "bad"], ["good"]] * 10), task="classify")


QUESTIONS = {
    "--label a or --label b, or train": lambda: FRAME.rename(columns={"label": "a"}).assign(b=[0, 1] * 10),
    "--label source, or train a language model": lambda: FRAME.rename(columns={"label": "source"}),
    r"begin with what look like labels \(0, 1\)": lambda: text_file("a.txt", "0 so bad\n1 so good\n" * 10),
    "is ARFF": lambda: text_file("a.arff", "@relation reviews\n@data\n" + "'so good',1\n" * 20),
}


@pytest.mark.parametrize("message", QUESTIONS)
def test_a_doubtful_task_is_a_question(check, message):
    with pytest.raises(InputError, match=message):
        check(QUESTIONS[message]())


def test_numbered_verses_are_a_corpus(check, gpt2):
    verses = text_file("a.txt", "".join(f"{n % 9 + 1} The fox ran on\n" for n in range(90)))
    findings = check(verses, model=gpt2)
    assert findings.choices == ["--task lm"]
    assert findings.examples[0].startswith("⟦1 The fox ran on\n2 The")


def test_nested_fields_are_read_by_name_or_listed(check):
    data = json_lines({"doc": {"body": text, "from": {"site": "a"}}, "label": label, "id": 1} for text, label in ROWS)
    with pytest.raises(InputError, match=r"such as doc\.body"):
        check(data, text="doc")
    findings = check(data, text="doc.body")
    assert findings.unused == ["doc.from.site", "id"]
    assert findings.examples[0].startswith("[CLS] the soup was fine 0 [SEP]")


def test_examples_are_the_text_as_written_and_truncated(check):
    prices = FRAME.assign(text=[f"$1,2{n:02}.50" for n in range(20)])
    assert "$1,200.50" in check(text_file("a.csv", prices.to_csv(index=False)), text="text").examples[0]
    examples = check(FRAME, max_length=4).examples
    assert examples == [f"[CLS] the soup [SEP] → ⟦{label}⟧" for label in ("good", "bad", "good")]


def test_examples_do_without_a_tokenizer_that_cannot_be_loaded(check, tmp_path):
    for name, text in (("config.json", "{}"), ("tokenizer.json", "{}"), ("model.safetensors", "")):
        text_file(f"empty/{name}", text)
    findings = check(FRAME, model=str(tmp_path / "empty"))
    assert findings.examples[0] == "the soup was fine 0 → ⟦good⟧"
    assert "without template or truncation" in told(findings)

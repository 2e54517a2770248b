"""What `--check` makes of data for several labels, questions, targets and embeddings."""

import json

import numpy as np
import pandas as pd
import pytest
import transformers
from checks import json_lines, text_file, told, without_helper_process  # noqa: F401

import nbtrain
from nbtrain import InputError
from nbtrain.data import samples
from nbtrain.engines.finetune.tasks.qa import Questions, answer_tokens, answers_of
from nbtrain.engines.finetune.tasks.text_scores import rouge, squad_scores
from nbtrain.engines.registry import get_engine
from nbtrain.training.tokens import Tokens

MENTIONS, QUESTIONS = samples.make("mentions")[:60], samples.make("questions")[:60]
SUMMARIES, SEARCHES = samples.make("summaries")[:60], samples.make("searches")[:60]
ASKED = ["question", "context"]
KINDS = ["food", "service", "setting"]


@pytest.fixture
def check(bert):
    return lambda data, **options: nbtrain.finetune(data, check=True, **{"model": bert, **options})


def chosen(data, **options):
    from nbtrain.api.functions import checked
    from nbtrain.data.sources import to_source

    options, _ = checked(get_engine("finetune"), {"data": to_source(data), **options}, thorough=False)
    return options.task, options.text, options.label


def marks(yes, no):
    return MENTIONS[["text"]].assign(
        **{kind: [yes if kind in row else no for row in MENTIONS["labels"]] for kind in KINDS}
    )


def csv(frame, **settings):
    return text_file("a.csv", frame.to_csv(index=False, **settings))


SEVERAL_LABELS = {
    "lists": lambda: MENTIONS,
    "lists under another name": lambda: json_lines(MENTIONS.rename(columns={"labels": "about"}).to_dict("records")),
    "printed lists": lambda: csv(MENTIONS),
    "bars": lambda: csv(MENTIONS.assign(labels=MENTIONS["labels"].str.join("|"))),
    "commas": lambda: csv(MENTIONS.assign(labels=MENTIONS["labels"].str.join(", "))),
    "columns": lambda: csv(marks(1, 0).assign(id=range(60))),
    "booleans": lambda: marks(True, False),
    "ticks": lambda: csv(marks("x", "")),
}


@pytest.mark.parametrize("name", SEVERAL_LABELS)
def test_every_form_of_several_labels_gives_the_same_rows(check, name):
    findings = check(SEVERAL_LABELS[name]())
    table = findings.tables["Labels"].set_index("label").sum(axis=1)
    assert "--task multilabel" in findings.choices
    assert table.to_dict() == MENTIONS["labels"].explode().value_counts().to_dict()
    assert findings.train_rows + findings.eval_rows == 60
    assert findings.examples[1].endswith(f"⟦{', '.join(MENTIONS['labels'][1]) or '(no label)'}⟧")


def test_numbered_labels_are_not_decimals(check):
    name = text_file("a.tsv", "".join(f"the soup was fine {n}\t{('4,27', '4', '27')[n % 3]}\n" for n in range(30)))
    assert check(name, task="multilabel").tables["Labels"]["label"].tolist() == ["4", "27"]


def test_label_columns_are_named_or_asked_for(check):
    with pytest.raises(InputError, match="several labels at once, use --label food,service"):
        check(marks(1, 0).drop(columns="setting"))
    assert check(marks(1, 0), label=["food", "service"]).unused == ["setting"]
    with pytest.raises(InputError, match="Row 3, column food: 7 is neither 0 nor 1"):
        check(marks(1, 0).assign(food=[1, 0, 1, 7] * 15), label="food,service")
    unknown = marks(1.0, 0.0).assign(food=[np.nan, 0, 1] * 20)
    assert "dropped 20 rows with no label" in told(check(unknown, label="food,service"))


def spans(answer, context):
    return [{"text": answer, "answer_start": context.index(answer)}] if answer else []


def squad():
    paragraphs = [
        {
            "context": context,
            "qas": [{"question": asked, "answers": spans(answer, context), "is_impossible": not answer}],
        }
        for context, asked, answer in QUESTIONS.to_numpy()
    ]
    return text_file("a.json", json.dumps({"version": "2", "data": [{"title": "Tales", "paragraphs": paragraphs}]}))


def as_on_the_hub():
    found = map(spans, QUESTIONS["answer"], QUESTIONS["context"])
    answers = [{key: [one[key] for one in row] for key in ("text", "answer_start")} for row in found]
    return QUESTIONS.drop(columns="answer").assign(answers=answers)


@pytest.mark.parametrize(
    "data", [squad, lambda: QUESTIONS, lambda: csv(QUESTIONS), as_on_the_hub, lambda: csv(as_on_the_hub())]
)
def test_every_form_of_questions_gives_the_same_rows(check, data):
    findings = check(data())
    assert "--task qa" in findings.choices
    assert findings.train_rows + findings.eval_rows == 60
    for example, (context, _, answer) in zip(findings.examples, QUESTIONS.to_numpy(), strict=False):
        assert example.endswith(f"{context} [SEP] → ⟦{answer or '(no answer)'}⟧")
    assert "have no answer" in told(findings)


def test_misplaced_and_missing_answers_are_counted(check):
    frame = QUESTIONS[QUESTIONS["answer"] != ""].reset_index(drop=True)
    frame["answer_start"] = list(map(str.index, frame["context"], frame["answer"]))
    frame.loc[2, "answer_start"] += 3
    frame.loc[5, "answer"] = "a unicorn"
    said = told(check(frame))
    assert "answer_start is off in 1 row (index 2)" in said
    assert "dropped 1 row whose answer is not in its context (index 5)" in said
    with pytest.raises(InputError, match="use --task seq2seq"):
        check(frame.assign(answer="a unicorn"), task="qa")


def test_windows_cover_a_long_context_and_find_its_answer(bert):
    context = "we sat by the window . " * 30 + "the fox found a red boot . " + "it was raining . " * 20
    frame = pd.DataFrame({"question": ["what ? " * 40], "context": [context], "answer": ["a red boot"]})
    spec = Questions(text=["question", "context"], label="answer", max_length=40, stride=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    windows, (answers,) = Tokens.of(spec.encode(tokenizer, frame)), answers_of(frame, spec)
    rows = range(len(windows.lengths))
    offsets = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    assert windows.lengths.max() == 40
    assert set(windows.per_token["starts"]) == {-1, *(start for start, _ in offsets)}
    found = {row: answer_tokens(answers, windows.row(row, "starts"), windows.row(row, "ends")) for row in rows}
    texts = [tokenizer.decode(windows.row(row)[span[0] : span[1] + 1]) for row, span in found.items() if span]
    assert set(texts) == {"a red boot"} and len(texts) < 3


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        (SUMMARIES, {}, ("seq2seq", ["text"], "summary")),
        (SUMMARIES.set_axis(["a", "b"], axis=1), {"label": "b"}, ("seq2seq", ["a"], "b")),
        (SUMMARIES.set_axis(["input", "output"], axis=1), {"model": "t5-small"}, ("seq2seq", ["input"], "output")),
        (SUMMARIES.assign(label=[0, 1] * 30), {}, ("classify", ["text"], "label")),
        (SEARCHES, {}, ("embed", ["query", "positive"], None)),
        (SEARCHES.assign(negative=SUMMARIES["text"]), {}, ("embed", ["query", "positive", "negative"], None)),
        (SEARCHES.assign(score=np.arange(60) / 7), {}, ("regress", ["query", "positive"], "score")),
        (SEARCHES.assign(score=np.arange(60) / 7), {"task": "embed"}, ("embed", ["query", "positive"], "score")),
        (SEARCHES.set_axis(["a", "b"], axis=1), {"task": "embed"}, ("embed", ["a", "b"], None)),
        (samples.make("reviews")[:99], {"task": "embed"}, ("embed", ["text"], "label")),
        (QUESTIONS.assign(answer=["yes", "no"] * 30), {"text": ASKED}, ("classify", ASKED, "answer")),
        (QUESTIONS, {"text": ["context", "question"]}, ("qa", ["question", "context"], "answer")),
    ],
)  # fmt: skip
def test_a_task_is_inferred_only_where_it_is_plain(data, options, expected):
    assert chosen(data, **options) == expected


def test_two_unnamed_texts_are_a_question():
    with pytest.raises(InputError, match="is the label"):
        chosen(SUMMARIES.set_axis(["a", "b"], axis=1))
    with pytest.raises(InputError, match="which its target"):
        chosen(SUMMARIES.set_axis(["a", "b"], axis=1), task="seq2seq")


def test_lists_of_passages_become_rows(check):
    frame = pd.DataFrame({"query": SEARCHES["query"], "pos": [[text] for text in SEARCHES["positive"]]})
    findings = check(frame.assign(neg=[["the soup was fine", "it was raining"]] * 60))
    assert findings.train_rows + findings.eval_rows == 120
    assert findings.examples[1].endswith("and not [CLS] it was raining [SEP]")


def test_a_model_of_the_wrong_kind_is_refused(check):
    with pytest.raises(InputError, match="needs an encoder-decoder model"):
        check(SUMMARIES)


@pytest.mark.parametrize(
    ("answer", "references", "expected"),
    [
        ("The Red-Boot!", ["a redboot"], (1, 1)),
        ("red boot", ["torn map", "old red boot shop"], (0, 2 / 3)),
        ("", [], (1, 1)),
        ("boot", [], (0, 0)),
        ("", ["boot"], (0, 0)),
    ],
)
def test_answers_are_scored_by_squads_rules(answer, references, expected):
    assert squad_scores(answer, references) == pytest.approx(expected)


def test_rouge_is_the_usual_one_and_reads_other_scripts():
    from rouge_score.rouge_scorer import RougeScorer

    text, reference = "#Person1# was running to the shops, twice.", "Person1 runs twice to a shop"
    usual = RougeScorer(["rougeL"], use_stemmer=True).score(reference, text)["rougeL"].fmeasure
    scores = rouge([text, "今天下雨", "Привет, мир"], [[reference], ["没有", "今天晴天"], ["привет мир"]])["rouge_l"]
    assert scores.tolist() == pytest.approx([usual, 0.5, 1])


def label_counts(report):
    return report.tables["Labels"].set_index("label").sum(axis=1).to_dict()


@pytest.mark.parametrize(
    "write",
    [
        lambda labels: "{" + ",".join(labels) + "}",
        lambda labels: str(set(labels)),
        " + ".join,
        "/".join,
        "\n".join,
        " ".join,
    ],
)
def test_rarer_ways_to_write_several_labels(check, write):
    written = csv(MENTIONS.assign(labels=MENTIONS["labels"].map(write)))
    assert label_counts(check(written, task="multilabel")) == label_counts(check(MENTIONS))


@pytest.mark.parametrize("kind", [int, float, bool])
def test_lists_of_0_and_1_are_read_by_position(check, kind):
    frame = MENTIONS.assign(labels=[[kind(name in row) for name in KINDS] for row in MENTIONS["labels"]])
    expected = {str(place): label_counts(check(MENTIONS))[name] for place, name in enumerate(KINDS)}
    assert label_counts(check(frame)) == label_counts(check(csv(frame))) == expected
    with pytest.raises(InputError, match="has 2 values, and there are 3 labels"):
        check(frame, eval=frame[:5].assign(labels=[[0, 1]] * 5))


def test_pairs_that_may_not_match_are_never_taken_as_matches(check):
    pairs = SEARCHES.iloc[:, :2].set_axis(["query", "passage"], axis=1)
    assert chosen(pairs.assign(relevant=[0, 1] * 30), task="embed") == ("embed", ["query", "passage"], "relevant")
    with pytest.raises(InputError, match=r"--label clicked\. If every row is a match, add --text query,passage"):
        chosen(pairs.assign(clicked=[0, 1] * 30), task="embed")
    listed = pairs.assign(neg=[[f"a wrong one {n}", f"another {n}"] for n in range(60)])
    listed = listed.rename(columns={"passage": "pos"})
    assert check(csv(listed)).examples == check(listed).examples
    assert "negative is the list of negative_1" in told(
        check(listed.drop(columns="neg").assign(negative_1=pairs["query"]))
    )


def test_summaries_that_repeat_are_not_classes():
    assert chosen(samples.make("summaries"))[0] == "seq2seq"
    few = SUMMARIES[:20].copy()
    few.iloc[1, 1] = few.iloc[0, 1]
    assert chosen(few)[0] == "seq2seq"


def test_a_class_beside_a_summary_is_not_passed_over():
    tickets = SUMMARIES.set_axis(["Description", "Summary"], axis=1).assign(Priority=["high", "low"] * 30)
    assert chosen(tickets) == ("classify", ["Description", "Summary"], "Priority")


def test_numbered_targets_are_asked_about_and_then_read(check):
    source, target = SUMMARIES.columns
    frame = SUMMARIES[[source]].assign(summary1=SUMMARIES[target], summary2="In short, " + SUMMARIES[target])
    with pytest.raises(InputError, match=f"--task seq2seq --text {source} --label summary\\."):
        chosen(frame, text=[source])
    given = {"task": "seq2seq", "text": [source], "label": "summary"}
    assert chosen(frame, **given) == ("seq2seq", [source], "summary")


def test_a_passage_that_questions_share_is_no_class():
    frame = QUESTIONS[ASKED].assign(question=[f"What about number {n}?" for n in range(60)])
    frame["context"] = list(dict.fromkeys(QUESTIONS["context"]))[:6] * 10
    assert chosen(frame, task="embed") == ("embed", ASKED, None)


def test_a_mark_for_no_label_is_pointed_out(check):
    cells = ["|".join(row) or "N/A" for row in MENTIONS["labels"][:56]] + ["N/A"] * 4
    assert "N/A is learned as a label" in told(check(MENTIONS.assign(labels=cells)))

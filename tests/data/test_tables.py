import datetime
import gzip
import json
import os
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nbtrain import InputError
from nbtrain.data import snapshots
from nbtrain.data.formats import plain_text
from nbtrain.data.reader import TableReader, read_table
from nbtrain.data.sources import ReadHints, to_source
from nbtrain.data.values import parse_list, typed

ROWS = pd.DataFrame(
    {
        "text": ["Café crème, très bon", 'She said "no"; twice', "NA", "null", "two\nlines here", "the plain one"],
        "label": [1, 0, 1, 0, 1, 0],
    }
)


def read(value, **hints):
    return read_table(to_source(value), ReadHints(**hints))


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


SAVERS = {
    "a.csv": lambda: ROWS.to_csv(index=False),
    "a.tsv": lambda: ROWS.to_csv(index=False, sep="\t"),
    "semicolons.csv": lambda: ROWS.to_csv(index=False, sep=";"),
    "pipes.csv": lambda: ROWS.to_csv(index=False, sep="|"),
    "crlf.csv": lambda: ROWS.to_csv(index=False, lineterminator="\r\n"),
    "bom.csv": lambda: ROWS.to_csv(index=False).encode("utf-8-sig"),
    "utf16.csv": lambda: ROWS.to_csv(index=False).encode("utf-16"),
    "utf16-no-bom.csv": lambda: ROWS.to_csv(index=False).encode("utf-16-le"),
    "windows.csv": lambda: ROWS.to_csv(index=False).encode("cp1252"),
    "title.csv": lambda: "Survey results\n\n" + ROWS.to_csv(index=False),
    "padded-title.csv": lambda: "Survey results,\n,\n" + ROWS.to_csv(index=False) + ",\n\n",
    "excel-hint.csv": lambda: "sep=;\n" + ROWS.to_csv(index=False, sep=";"),
    "joined.csv": lambda: ROWS[:3].to_csv(index=False) + ROWS[3:].to_csv(index=False),
    "padded-names.csv": lambda: ROWS.to_csv(index=False).replace("text,label", " text , label"),
    "a.csv.gz": lambda: gzip.compress(ROWS.to_csv(index=False).encode()),
    "a.jsonl": lambda: ROWS.to_json(orient="records", lines=True),
    "lines.json": lambda: ROWS.to_json(orient="records", lines=True),
    "a.jsonl.gz": lambda: gzip.compress(ROWS.to_json(orient="records", lines=True).encode()),
    "a.json": lambda: ROWS.to_json(orient="records", indent=1),
    "trailing-comma.json": lambda: ROWS.to_json(orient="records")[:-1] + ",]",
    "columns.json": lambda: ROWS.to_json(),
    "split.json": lambda: ROWS.to_json(orient="split"),
    "wrapped.json": lambda: json.dumps({"version": 1, "data": ROWS.to_dict("records")}),
    "a.parquet": lambda: ROWS.to_parquet(),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_way_of_saving_gives_the_same_rows(name):
    assert read(write(name, SAVERS[name]())).frame.to_dict("list") == ROWS.to_dict("list")


def test_xlsx_with_a_title():
    with pd.ExcelWriter("a.xlsx") as book:
        ROWS.to_excel(book, index=False, startrow=2)
        book.sheets["Sheet1"]["A1"] = "Survey results"
    assert read("a.xlsx").frame.to_dict("list") == ROWS.to_dict("list")


@pytest.mark.parametrize(
    ("encoding", "text"), [("gb18030", "这个很好吃，我们还要来"), ("big5", "這個很好吃，我們還要來")]
)
def test_chinese_encodings_are_detected(encoding, text):
    assert read(write("a.csv", f"text,label\n{text},1\n".encode(encoding))).frame["text"][0] == text


def test_a_code_page_is_shown_with_what_it_gave():
    table = read(write("a.csv", "text,label\nОчень вкусный суп и хороший хлеб,1\n".encode("cp1251")))
    assert table.frame["text"][0] == "Очень вкусный суп и хороший хлеб"
    assert "as Windows-1251, which gives 'Очень" in table.notes[0]
    assert read("a.csv", encoding="koi8-r").notes == []


def test_objects_in_memory():
    import datasets
    import polars
    import pyarrow

    lists = ROWS.to_dict("list")
    for value in (
        polars.DataFrame(lists),
        polars.LazyFrame(lists),
        pyarrow.table(lists),
        datasets.Dataset.from_dict(lists),
        lists,
        ROWS.to_dict("records"),
    ):
        assert read(value).frame.to_dict("list") == lists
    assert read([("a", 1), ("b", 2)]).frame.to_dict("list") == {"0": ["a", "b"], "1": [1, 2]}
    named = datasets.Dataset.from_dict(lists).cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    assert read(named).frame["label"].tolist()[:2] == ["good", "bad"]


def test_a_hub_address_is_fetched_by_datasets(monkeypatch):
    # `datasets` takes owner/name as a folder where one exists, which spares the test the network.
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    Path("owner/reviews").mkdir(parents=True)
    ROWS.to_parquet("owner/reviews/train.parquet")
    assert read("hf://owner/reviews").frame.to_dict("list") == ROWS.to_dict("list")


def test_a_missing_header_is_detected_and_can_be_overridden():
    table = read(write("a.csv", ROWS.to_csv(index=False, header=False)))
    assert table.frame.to_dict("list") == {"0": ROWS["text"].tolist(), "1": ROWS["label"].tolist()}
    assert "no header" in table.notes[0]
    assert len(read("a.csv", header=True).frame) == 5
    assert len(read(write("words.csv", "so good,pos\nso bad,neg\nfine,pos\n")).frame) == 3
    assert len(read(write("named.csv", "body,verdict\nso good,pos\nso bad,neg\n")).frame) == 2


def test_unbalanced_quotes_in_a_tsv_lose_no_row():
    texts = ['" He left', 'she said " , and then', '" whole "', 'plain"']
    assert (
        read(write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))).frame["text"].tolist()
        == texts
    )
    # These two would parse, as one row.
    assert len(read(write("b.tsv", 'text\tlabel\n"opens\t1\ncloses"\t0\n')).frame) == 2


@pytest.mark.parametrize("title", ["", "Films, as of May\n"])
def test_a_separator_of_two_characters(title):
    lines = "".join(f"{number}::Film {number}, The::Comedy|Drama\n" for number in range(12))
    assert read(write("films.dat", title + lines)).frame.iloc[0].tolist() == [0, "Film 0, The", "Comedy|Drama"]


def test_types_are_decided_by_the_whole_column():
    frame = read(
        write("a.csv", 'zip,big,n,x,region,flag\n007,99999999999999999999,1,"1,5",NA,True\n010,1,NA,2,EU,false\n')
    ).frame
    assert frame.iloc[0].tolist() == ["007", "99999999999999999999", 1, 1.5, "NA", True]
    assert frame["n"].isna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,1\nfine too,0\none, two,1\n", "line 4: 3 fields"),
        ("a.csv", 'text,label\n"a, b",1\n"never closed,0\nlost,1\n', "line 3: a quoted field"),
        ("a.jsonl", '{"a": 1}\n{"a": 2}\n{"a": \n', "line 3"),
        ("a.json", "[" * 100_000, "nested over 100 deep"),
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv.gz", gzip.compress(b"a,b\n" * 9999)[:-20], "damaged gzip"),
        ("a.parquet", "not parquet", "not a readable Parquet"),
        ("a.xlsx", "not a zip", "not a readable xlsx"),
    ],
    ids=range(9),
)
def test_a_broken_file_names_the_place(name, content, message):
    with pytest.raises(InputError, match=message):
        read(write(name, content))


def test_a_byte_of_another_encoding_is_placed():
    write("a.csv", ("text,label\n" + "très été à côté,1\n" * 3).encode() + b"bad \xff byte,0\n")
    with pytest.raises(InputError, match="line 5: this is not utf-8"):
        read("a.csv", encoding="utf-8")
    assert "--encoding overrides" in read("a.csv").notes[0]


def test_folders_and_globs():
    Path("parts").mkdir()
    ROWS[:2].to_csv("parts/1.csv", index=False)
    ROWS[2:].to_csv("parts/2.csv", index=False)
    for pattern in ("parts", "parts/*.csv"):
        assert read(pattern).frame.to_dict() == ROWS.to_dict()
    write("parts/3.csv", "other,label\nx,1\n")
    with pytest.raises(InputError, match=r"3\.csv has the columns"):
        read("parts")
    with pytest.raises(InputError, match=r"Did you mean 1\.csv"):
        read("parts/1.cvs")
    Path("parts/1.csv").rename("parts/train.csv")
    Path("parts/2.csv").rename("parts/test.csv")
    with pytest.raises(InputError, match="both training and held-out"):
        read("parts")


def test_a_large_file_streams_in_chunks():
    pd.DataFrame({"text": [f"row {n}" for n in range(2500)], "label": 1}).to_csv("a.csv", index=False)
    chunks = list(TableReader(to_source("a.csv"), ReadHints()).chunks(1000))
    assert [len(chunk) for chunk in chunks] == [1000, 1000, 500]
    assert chunks[2].loc[2499, "text"] == "row 2499"


@settings(
    derandomize=True, max_examples=150, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    st.lists(st.text("ab ,;|\"'\n#é中", min_size=1).map(lambda text: f"w{text}w"), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
)
def test_whatever_pandas_writes_is_read_back(texts, separator):
    frame = pd.DataFrame({"text": texts, "label": range(len(texts))})
    frame.to_csv("a.csv", index=False, sep=separator)
    assert read("a.csv").frame.to_dict("list") == frame.to_dict("list")


def test_passages_add_up_to_the_text():
    text = "".join(f"Line {n} of it. \n" + "\n" * (n % 3) for n in range(500)) + "x" * 9000
    passages = list(plain_text.read_passages(Path(write("a.txt", text)), None, 100))
    assert "".join(passages) == text
    assert len(passages) > 50


def test_a_snapshot_keeps_the_index_and_the_types():
    values = [1, "one", (1, 2), datetime.date(2020, 1, 2), Decimal("1.5"), [1, "a"], {"k": 2**70}, None]
    index = pd.MultiIndex.from_arrays([list("abcdefgh"), pd.date_range("2020", periods=8)], names=["who", None])
    frame = pd.DataFrame({"mixed": values, "kind": pd.Categorical(list("xyxyxyxy")), "n": np.arange(8)}, index=index)
    snapshots.save(frame, Path("a.parquet"))
    loaded = snapshots.load(Path("a.parquet"))
    assert loaded.to_dict("list") == frame.to_dict("list")
    assert (loaded.index.tolist(), loaded.index.names) == (index.tolist(), ["who", None])
    assert snapshots.to_bytes(frame) == snapshots.to_bytes(frame.copy())


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("finetune/mrpc/train.tsv", 3668, 5),
        ("finetune/mrpc/dev.tsv", 408, 5),
        ("finetune/mrpc/msr_paraphrase_test.txt", 1725, 5),
        ("finetune/stsb/train.tsv", 5749, 10),
        ("finetune/sst2/train.tsv", 67349, 2),
        ("finetune/waimai_10k/waimai_10k.csv", 11987, 2),
        ("finetune/wnut17/wnut17train.conll", 3394, 2),
        ("finetune/wnut17/emerging.test.annotated", 1287, 2),
        ("widedeep/adult/adult.data", 32561, 15),
        ("nmt/tatoeba_cmn_eng/cmn.txt", 29155, 3),
    ],
)
def test_public_files_give_every_row(public_data, name, rows, columns):
    assert read(os.fspath(public_data / name)).frame.shape == (rows, columns)


def test_large_integers_with_gaps_stay_exact():
    import polars
    import pyarrow

    columns = {"id": [2**60 + 1, None, 2**60 + 2]}
    rows = [{"id": value} for value in columns["id"]]
    for value in (
        columns,
        rows,
        pyarrow.table(columns),
        polars.DataFrame(columns),
        write("a.jsonl", "\n".join(map(json.dumps, rows))),
    ):
        assert read(value).frame["id"].dropna().tolist() == [2**60 + 1, 2**60 + 2]


def test_a_stray_quote_far_into_a_tsv_loses_no_row(monkeypatch):
    monkeypatch.setattr("nbtrain.data.formats.delimited._HEAD_CHARACTERS", 2000)
    texts = ["plain text"] * 500 + ['"he said so', "between", 'it was 12"', '"Jaws" is great']
    assert (
        read(write("a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))).frame["text"].tolist()
        == texts
    )


def test_odd_heads_and_codes():
    assert read(write("a.csv", "# exported, by a tool\ntext,label\na b,1.1\nc d,1.10\n")).frame["label"].tolist() == [
        "1.1",
        "1.10",
    ]
    assert len(read(write("b.csv", "great food\nbad service\n")).frame) == 2


@pytest.mark.parametrize("names", [("train-0-of-1.csv", "test-0-of-1.csv"), ("train/part-0.csv", "dev/part-0.csv")])
def test_a_folder_of_splits_is_not_pooled(names):
    for name in names:
        (Path("set") / name).parent.mkdir(parents=True, exist_ok=True)
        ROWS.to_csv(Path("set") / name)
    with pytest.raises(InputError, match="both training and held-out"):
        read("set")


def test_lists_as_a_csv_file_holds_them():
    words = ["John", "it's", 'a "b"']
    for text in (str(words), json.dumps(words), str(np.array(words, dtype=object))):
        assert parse_list(text) == words
    assert parse_list("[MASK] is [MASK]") is None


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        (["1,234.50", "7", "n/a"], [1234.5, 7, None]),
        (["1.234,50", "-0,25"], [1234.5, -0.25]),
        (["1\u00a0234,5 €", "12 €"], [1234.5, 12]),
        (["$1,200.00", "$3.10"], [1200, 3.1]),
        (["1,234", "5,678"], None),
        (["$1.50", "€1.50"], None),
        (["10.0.0.1", "192.168.100.200"], None),
        (["01.50", "02.25"], None),
    ],
)
def test_thousands_and_currencies_only_where_they_are_plain(texts, numbers):
    column = typed(pd.Series(texts))
    assert [None if pd.isna(value) else value for value in column] == (numbers or texts)


@pytest.mark.parametrize("depth", [101, 900, 100_000])
def test_deep_json_is_refused(depth):
    Path("deep.jsonl").write_text('{"a": 1}\n{"a": ' + "[" * depth + "]" * depth + "}\n")
    with pytest.raises(InputError, match="line 2: the JSON is nested over 100 deep"):
        read_table(to_source("deep.jsonl"), ReadHints())

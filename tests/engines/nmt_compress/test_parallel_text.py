"""Reading sentence pairs and word vectors."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import nbtrain
from nbtrain.data import samples
from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints
from nbtrain.engines.nmt_compress.data import prepare
from nbtrain.engines.nmt_compress.options import NmtOptions, Recipes
from nbtrain.engines.nmt_compress.readers import ParallelData, read_pairs, read_sentences
from nbtrain.engines.nmt_compress.vectors.readers import read_vectors, write_rows


def pairs(data, src=None, tgt=None):
    return read_pairs(ParallelData().convert(data), src, tgt, ReadHints()).frame.iloc[:, :2].to_numpy().tolist()


def write(name, lines, end="\n", encoding="utf-8"):
    Path(name).write_bytes("".join(line + end for line in lines).encode(encoding))


LINES = st.lists(
    st.text('ab ü\t\r\u2028\x85\x0c"中', min_size=1, max_size=12).map(lambda text: f"x{text}y"), min_size=1, max_size=8
)


@settings(derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(LINES, st.sampled_from(["\n", "\r\n"]), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_only_a_line_feed_ends_a_line(lines, end, encoding):
    write("c.en", lines, end, encoding)
    write("c.de", map(str, range(len(lines))))
    assert pairs("c", "en", "de") == [[line, str(number)] for number, line in enumerate(lines)]


@pytest.mark.parametrize("data", ["c", "c.en", "c.*", "."])
def test_ways_to_name_two_files(data):
    write("c.en", ["one", "two", "", ""])
    write("c.de", ["eins", "zwei"])
    assert pairs(data, tgt="de") == [["one", "eins"], ["two", "zwei"]]
    with pytest.raises(nbtrain.InputError, match="--src de --tgt en"):
        pairs(data)
    with pytest.raises(nbtrain.InputError, match="languages there: de, en"):
        pairs(data, "en", "fr")


def test_a_folder_with_held_out_files_is_refused():
    for name in ("train.en", "train.de", "val.en", "val.de"):
        write(name, ["a"])
    with pytest.raises(nbtrain.InputError, match=r"train --eval .*val$"):
        pairs(".", "en", "de")


def test_unequal_counts_name_the_point_of_drift():
    frame = samples.make("phrases")[:600]
    write("c.en", frame["en"])
    write("c.de", frame["de"].drop(411))
    with pytest.raises(nbtrain.InputError, match=r"has 600 sentences and .* has 599.*number 41[0-4]"):
        nbtrain.nmt_compress("c", src="en", tgt="de")


def test_a_shift_behind_equal_counts_is_pointed_out():
    words = np.random.default_rng(0).integers(2, 30, 1000)
    english, german = ([f"{word} " * count + str(row) for row, count in enumerate(words)] for word in ("cat", "Katze"))
    assert not nbtrain.nmt_compress(pd.DataFrame({"en": english, "de": german}), check=True).warnings
    shifted = pd.DataFrame({"en": english, "de": german[:500] + german[501:] + ["Ende"]})
    assert "do not go together" in " ".join(nbtrain.nmt_compress(shifted, check=True).warnings)


def test_talk_metadata_is_dropped_even_where_the_sides_differ():
    write("train.tags.de-en.en", ["<url>http://x.invalid</url>", "<talkid>1</talkid>", "a < b", "<b>bold</b>"])
    write(
        "train.tags.de-en.de",
        ["<url>http://x.invalid</url>", "<title>T</title>", "<speaker>S</speaker>", "a kleiner b", "fett"],
    )
    assert pairs("train.tags.de-en") == [["a kleiner b", "a < b"], ["fett", "<b>bold</b>"]]


def test_xml_expands_no_declared_entity():
    doctype = '<!DOCTYPE x [<!ENTITY big "' + "x" * 99 + '"><!ENTITY file SYSTEM "secret.txt">]>'
    Path("secret.txt").write_text("secret")
    write(
        "d.en.xml",
        [
            doctype,
            '<seg id="1"> R&D &amp;lt; &#228; &big; &file; </seg>',
            '<seg id="2"/><seg id="3">two',
            "lines</seg>",
        ],
    )
    write("d.de.xml", [f'<seg id="{number}">{number}</seg>' for number in (1, 2, 3)])
    assert pairs("d", "en", "de") == [["R&D &lt; ä &big; &file;", "1"], ["", "2"], ["two\nlines", "3"]]


def test_tatoeba_in_both_directions():
    credit = "\tCC-BY 2.0 (France) Attribution: tatoeba.org #1"
    write(
        "cmn.txt",
        [f'"Is it you?\t是你吗？{credit}', "", f"The cat.\t这只猫。{credit}", f"a\tb\tc{credit}"],
        encoding="utf-8-sig",
    )
    assert (
        pairs("cmn.txt")
        == pairs("cmn.txt", tgt="zh")
        == pairs("cmn.txt", "0", "zh")
        == pairs("cmn.txt", "en", "zh")
        == [['"Is it you?', "是你吗？"], ["The cat.", "这只猫。"]]
    )
    assert (
        pairs("cmn.txt", "zh", "en")
        == pairs("cmn.txt", "1", "0")
        == [["是你吗？", '"Is it you?'], ["这只猫。", "The cat."]]
    )


def test_tables():
    frame = samples.make("phrases")[:30]
    expected = frame.to_numpy().tolist()
    frame.assign(id=range(30)).rename(columns={"en": " EN "}).to_csv("t.csv", sep=";", index=False, encoding="cp1252")
    assert pairs("t.csv", "en", "de") == pairs("t.csv") == expected
    assert pairs([{"translation": {"de": de, "en": en}} for en, de in expected], "en", "de") == expected
    assert pairs(pd.DataFrame({"target": frame["de"], "source": frame["en"]})) == expected
    assert read_sentences(ParallelData().convert(frame.assign(id=1, fr=frame["de"])), "en", ReadHints()).equals(
        frame["en"]
    )
    assert pairs([tuple(pair) for pair in expected]) == expected
    with pytest.raises(nbtrain.InputError, match="--src en --tgt de"):
        pairs(frame.assign(fr=frame["en"]))


def test_repeated_sentences_stay_on_one_side_and_filtering_drops_whole_pairs():
    frame = pd.DataFrame(
        {
            "en": [f"source {row // 3}" for row in range(300)],
            "de": [f"Ziel {(row + 1) // 3 if row % 30 < 9 else -row}" for row in range(300)],
        }
    )
    frame.loc[5, "de"] = " "
    findings = Findings()
    split = prepare(NmtOptions(data=ParallelData().convert(frame), eval=0.3), findings)
    assert 60 < len(split.eval) < 120 and len(split.train) + len(split.eval) == 299
    assert not any(set(split.train[side]) & set(split.eval[side]) for side in ("en", "de"))
    assert "dropped 1 row with an empty side (index 5)" in findings.notes[0]


@pytest.mark.real_data
def test_iwslt_and_multi30k(public_data):
    talks = pairs(public_data / "nmt/iwslt17_en_zh/IWSLT17.TED.tst201[01].en-zh")
    xml = "".join(path.read_text() for path in (public_data / "nmt/iwslt17_en_zh").glob("*tst201[01]*.en.xml"))
    assert len(talks) == xml.count("<seg ")
    assert (
        nbtrain.nmt_compress(
            public_data / "nmt/multi30k/train", src="en", eval=public_data / "nmt/multi30k/val", check=True
        ).warnings
        == []
    )


def test_recipes():
    assert Recipes().convert("int8+PRUNE:70%+codes:32x16,none,prune:.8,prune:0.80") == [
        "codes:32x16+prune:0.7+int8",
        "prune:0.8",
    ]
    for wrong, hint in {
        "prun:0.5": "mean prune",
        "codes:32x15": "power of two",
        "prune:80": "prune:0.8",
        "int8+int8": "twice",
    }.items():
        with pytest.raises(nbtrain.InputError, match=hint):
            nbtrain.nmt_compress("sample:phrases", compress=wrong)


def test_vector_formats_agree():
    words, matrix = ["the", ". . .", "猫", "3.5"], np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)
    write_rows(Path("glove.txt"), words, matrix)
    write_rows(Path("w2v.vec"), words, matrix, matrix.shape)
    Path("w2v.bin").write_bytes(
        b"4 5\n"
        + b"".join(
            word.replace(" ", "_").encode() + b" " + row.tobytes() + b"\n"
            for word, row in zip(words, matrix, strict=True)
        )
    )
    np.save("m.npy", matrix)
    for name in ("glove.txt", "w2v.vec", "w2v.bin", "m.npy"):
        assert np.array_equal(read_vectors(Path(name), None).matrix, matrix)
    assert read_vectors(Path("w2v.vec"), None).words == words
    for line in ("short 0.1 0.2", "long 0.1 0.2 0.3 0.4 0.5 0.6"):
        Path("bad.txt").write_text(Path("glove.txt").read_text() + line)
        with pytest.raises(nbtrain.InputError, match="line 5: expected a word and then 5 numbers"):
            read_vectors(Path("bad.txt"), None)

"""Translation memories, direction and alignment, as `--check` shows them."""

import numpy as np
import pytest
from checks import json_lines, text_file, told

import nbtrain

PAIRS = [(f"Der Zug {n} kommt.", f"Le train {n} arrive.") for n in range(20)]
FIRST = "de: Der Zug 0 kommt. → fr: ⟦Le train 0 arrive.⟧"


def check(data, **options):
    return nbtrain.nmt_compress(data, check=True, **options)


def units(form):
    return "".join(form.format(de=de.replace("Zug", '<g id="1">Zug</g>'), fr=fr) for de, fr in PAIRS)


def tsv(name, pairs):
    return text_file(name, "".join("\t".join(pair) + "\n" for pair in pairs))


FILES = {
    "tmx": lambda: text_file(
        "a.tmx",
        '<tmx version="1.4"><header srclang="de"/><body>'
        + units('<tu><tuv xml:lang="fr"><seg>{fr}</seg></tuv><tuv xml:lang="de"><seg>{de}</seg></tuv></tu>')
        + "</body></tmx>",
    ),
    "xliff 1": lambda: text_file(
        "a.xlf",
        '<xliff version="1.2"><file source-language="de" target-language="fr"><body>'
        '<trans-unit><source>Offen</source><target state="needs-translation">Offen</target></trans-unit>'
        + units("<trans-unit><source>{de}</source><target>{fr}</target></trans-unit>")
        + "</body></file></xliff>",
    ),
    "xliff 2": lambda: text_file(
        "a.xliff",
        '<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" srcLang="de" trgLang="fr"><file>'
        + units("<unit><segment><source>{de}</source><target>{fr}</target></segment></unit>")
        + "</file></xliff>",
    ),
    "a name": lambda: json_lines(({"translation": {"fr": fr, "de": de}} for de, fr in PAIRS), "de-fr.jsonl"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_own_direction(name):
    findings = check(FILES[name]())
    assert (findings.train_rows + findings.eval_rows, findings.examples[0]) == (20, FIRST)


def test_unnamed_columns_go_by_the_file_name_and_are_shown():
    findings = check(tsv("news.fr-de.tsv", [pair[::-1] for pair in PAIRS]), src="de", tgt="fr")
    assert findings.examples[0] == FIRST
    assert "took column 1 as de ('Der Zug 0 kommt.')" in told(findings)


def test_a_first_question_is_a_pair_and_quotation_marks_are_text():
    findings = check(tsv("a.tsv", [("Wann?", "Quand?"), ('"Jetzt."', "«Maintenant.»"), *PAIRS]), src="de", tgt="fr")
    assert findings.examples[:2] == ["de: Wann? → fr: ⟦Quand?⟧", 'de: "Jetzt." → fr: ⟦«Maintenant.»⟧']


@pytest.mark.parametrize("shift", [0, 1])
def test_a_shift_is_found_in_a_small_file(shift):
    lengths = np.random.default_rng(0).integers(2, 20, 16)
    text_file("a.de", "".join("Wort " * length + f"{n}\n" for n, length in enumerate(lengths)))
    text_file("a.fr", "".join("mot " * length + f"{n}\n" for n, length in enumerate(np.roll(lengths, shift))))
    assert ("moved up by 1 row" in told(check("a", src="de", tgt="fr"))) == bool(shift)


def test_marked_rows_are_left_out_and_other_fields_listed():
    rows = [{"id": n, "translation": {"de": de, "fr": fr, "it": "Treno"}} for n, (de, fr) in enumerate(PAIRS)]
    rows.insert(0, {"id": -1, "translation": {"de": "Halt", "fr": "#N/A"}})
    findings = check(json_lines(rows), src="de", tgt="fr")
    assert (findings.examples[0], findings.unused) == (FIRST, ["id", "translation.it"])
    assert "dropped 1 row with the spreadsheet error #N/A in fr" in told(findings)

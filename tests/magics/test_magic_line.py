import json
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.completer import provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

from nbtrain import InputError
from nbtrain.core.flags import parse_flags
from nbtrain.core.options import convert_given
from nbtrain.data import samples
from nbtrain.magics.commands import magic_options
from nbtrain.magics.line import split_line

NAMESPACE = {"rate": 0.25, "folder": "my data", "names": ["a b", "c"], "n": 3}


def words(line):
    return [word.value for word in split_line(line, NAMESPACE)]


def flags(line):
    options = magic_options("finetune")
    return convert_given(options, parse_flags(split_line(line, NAMESPACE), options, positional="data"))


def test_types_come_whole_from_a_line():
    assert flags("--types when=time,a=list --types b=text")["types"] == {"when": "time", "a": "list", "b": "text"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (r'C:\data\new.csv "D:\My Files\t.csv"', [r"C:\data\new.csv", r"D:\My Files\t.csv"]),
        ("""--p="a b" --q='c d' --r=e""", ["--p", "a b", "--q", "c d", "--r=e"]),
        ("{rate * 2} $rate {names} {rate:.1f}", [0.5, 0.25, ["a b", "c"], "0.2"]),
        ("$folder/train.csv {folder}/x${n}", ["my data/train.csv", "my data/x3"]),
        ("""'{"a": {"b": 1}}' "{rate} $rate" {"k": true}""", ['{"a": {"b": 1}}', "{rate} $rate", '{"k": true}']),
        ("{{x}} $$5 $5", ["{x}", "$5", "$5"]),
        ('"#1 String" a#b # the rest "is a comment', ["#1 String", "a#b"]),
        ("a # comment\nb \\\n c", ["a", "b", "c"]),
        ('O\'Brien.csv ""', ["O'Brien.csv", ""]),
    ],
)
def test_words(line, expected):
    assert words(line) == expected


@settings(derandomize=True)
@given(st.lists(st.text().filter(lambda text: '"' not in text)))
def test_anything_in_quotes_arrives_unchanged(texts):
    assert words(" ".join(f'"{text}"' for text in texts)) == texts


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{rte}", "no variable rte. Did you mean rate"),
        ("$foldr", "Did you mean folder"),
        ('"open', "never closed"),
        ("{1 / 0}", "ZeroDivisionError"),
        ("--epoch 1", "Did you mean --epochs"),
        ("--batch 1", "no flag --batch"),
        ("--lr --wait", "--lr needs a value"),
        ("sample:reviews --text a b", "'b' belongs to no flag"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(InputError, match=message):
        flags(line)


def test_flags():
    assert flags("--batch_size 4 --learning_rate=1e-3 --no-header --wait --max-time 1h30m") == {
        "batch_size": 4, "lr": 1e-3, "header": False, "wait": True, "max_time": 5400,
    }  # fmt: skip
    assert flags("--text a,b") == flags("--text a --text b") == {"text": ["a", "b"]}
    assert flags('--prompts "Well, then" --prompts {names} --prompts "--x"') == {
        "prompts": ["Well, then", "a b", "c", "--x"]
    }
    assert flags("""--trainer-arg max_grad_norm=0.5 --trainer-arg '{"optim": "sgd"}'""")["trainer_arg"] == {
        "max_grad_norm": 0.5,
        "optim": "sgd",
    }
    aliases = "--num_train_epochs 2 --per_device_train_batch_size 4 --model_name_or_path a/b --max_seq_length 9"
    assert flags(aliases) == {"epochs": 2, "batch_size": 4, "model": "a/b", "max_length": 9}


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "nbtrain")
    shell.user_ns["reviews"] = samples.make("reviews")[:100]
    yield shell
    InteractiveShell.clear_instance()


def test_a_variable_is_data_and_wins_over_a_file(shell, capsys):
    Path("reviews").write_text("text,label\n")
    shell.run_cell("report = %finetune reviews --check --eval {0.1 * 2}").raise_error()
    assert shell.user_ns["report"].eval_rows == 20
    assert "both a variable and a file" in capsys.readouterr().out


def test_the_cell_form_and_local_variables(shell):
    shell.run_cell("%%finetune reviews --as report\n--check  # no training\n--limit 50").raise_error()
    assert shell.user_ns["report"].train_rows == 50
    shell.run_cell(
        "def f():\n    few = reviews[:30]\n    report = %finetune few --check\n    return report\nlocal = f()"
    ).raise_error()
    assert shell.user_ns["local"].train_rows == 30


def test_a_mistake_shows_without_a_traceback(shell, capsys):
    shell.run_cell("%finetune reveiws")
    assert (
        capsys.readouterr().out.strip()
        == "InputError: There is no variable or file called reveiws. Did you mean reviews?"
    )


def test_help_lists_every_flag(shell, capsys):
    shell.run_cell("%finetune --help")
    shown = capsys.readouterr().out
    assert all(option.flag in shown for name, option in magic_options("finetune").items() if name != "data")


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (
            "%finetune reviews --max-",
            {"--max-steps", "--max-time", "--max-length", "--max-grad-norm", "--max-target-length"},
        ),
        ("run = %finetune reviews --bat", {"--batch-size"}),
        ("%%finetune reviews\n--wait\n--task c", {"classify"}),
        ("%finetune reviews --text ", {"text", "label"}),
        ("%finetune sample:re", {"sample:reviews"}),
        ("%runs sh", {"show"}),
    ],
)
def test_completion(shell, typed, expected):
    with provisionalcompleter():
        completed = {typed[: found.start] + found.text for found in shell.Completer.completions(typed, len(typed))}
    assert {text.split()[-1] for text in completed} == expected


def test_runs_is_an_empty_table_at_first(shell):
    table = shell.run_line_magic("runs", "")
    assert isinstance(table, pd.DataFrame)
    assert json.loads(table.to_json())["status"] == {}

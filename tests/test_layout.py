"""Two rules of docs/architecture.md that import-linter cannot check."""

import ast
import re

from helpers import PROJECT

from nbtrain.engines.finetune.tasks import TASKS
from nbtrain.engines.registry import ENGINES
from nbtrain.engines.rlhf.stages import METHODS

PACKAGE = PROJECT / "nbtrain"
MIGRATION = PACKAGE / "core/migrate.py"


def sources(*folders):
    return [path for folder in folders for path in (PACKAGE / folder).rglob("*.py") if path != MIGRATION]


def compared_texts(path):
    """The texts in the file's comparisons and `case` patterns."""
    tests = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare | ast.MatchValue))
    return {part.value for test in tests for part in ast.walk(test) if isinstance(part, ast.Constant)}


def test_no_layer_below_the_engines_names_one():
    # Unless it is written as a magic or a module, "caption" is the everyday word.
    names = re.compile("|".join([*(ENGINES.keys() - {"caption"}), "%caption", r"engines\.caption"]))
    lower = sources("export", "models", "training", "data", "core")
    assert len(lower) > 50
    assert [path.name for path in lower if names.search(path.read_text())] == []


def test_nothing_compares_the_name_of_a_task_or_a_stage():
    assert "base" in compared_texts(PACKAGE / "engines/nmt_compress/train/compare.py")
    of_widedeep = set(sources("engines/widedeep"))  # Its own --task has some of the same words.
    names = {*TASKS, *METHODS}
    found = {path: compared_texts(path) & names for path in set(sources("")) - of_widedeep}
    commands = {PACKAGE / "magics/commands.py", PACKAGE / "cli/__init__.py"}  # Here, rm removes a run.
    assert {path.name: texts for path, texts in found.items() if texts - ({"rm"} if path in commands else set())} == {}

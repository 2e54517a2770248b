"""Show records as a model gets them."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from nbtrain.core import helper_process
from nbtrain.core.errors import InputError, RunFailed
from nbtrain.data.findings import Example, Findings
from nbtrain.training.options import RUN_PREFIX

NO_METRIC: dict[str, Any] = {"metric": None, "lower_is_better": None}
"""For the helper's options. It runs without torch, which the user's code may import."""


def with_tokenizer(function: str, model: str, arguments: tuple[Any, ...], plain: list[Example]) -> Findings:
    """The examples that `function` gives in a helper process, or the `plain` ones if it cannot load the tokenizer."""
    try:
        if model.startswith(RUN_PREFIX):
            raise InputError(f"The tokenizer of {model} is loaded only when the run starts.")
        findings: Findings = helper_process.call(function, *arguments, without=("torch", "torchvision"))
    except (InputError, RunFailed) as error:
        reason = str(error).partition("\n")[0]
        return Findings(marked=plain, warnings=[f"The examples are shown without template or truncation. {reason}"])
    return findings


def decoded(tokenizer: Any, ids: Sequence[int], trained: Sequence[int]) -> Example:
    """Each piece is cut from the whole, since a tokenizer may drop the space before a piece that it decodes alone."""
    pieces, count, done = [], 0, 0
    for is_trained, run in groupby(trained):
        count += len(list(run))
        text = tokenizer.decode(list(ids[:count]), clean_up_tokenization_spaces=False)
        pieces.append((text[done:], bool(is_trained)))
        done = len(text)
    return pieces


def with_target(given: str, target: str) -> Example:
    return [(f"{given} → ", False), (target, True)]

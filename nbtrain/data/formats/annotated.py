"""Annotations that are nested in JSON: the export of Label Studio, and the questions of SQuAD."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError, counted
from nbtrain.data.formats.reading import Declared
from nbtrain.data.values import is_list, leaves

_VALUES = ("choices", "labels", "rating", "number", "taxonomy", "text")


def is_label_studio(frame: pd.DataFrame) -> bool:
    return (
        {"data", "annotations"} <= set(frame.columns) and len(frame) > 0 and isinstance(frame["data"].iloc[0], Mapping)
    )


def flat_label_studio(frame: pd.DataFrame, declared: Declared) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a column for each field of the tasks' data, and one for each control that annotators filled in."""
    results, differing = [], 0
    for annotations in frame["annotations"]:
        given = list(annotations) if is_list(annotations) else []
        done = sorted(
            (one for one in given if not one.get("was_cancelled")), key=lambda one: bool(one.get("ground_truth"))
        )
        answers = [_answers(one, declared) for one in done]
        differing += any(answer != answers[-1] for answer in answers)
        results.append(answers[-1] if answers else None)
    if differing:
        declared.note(f"Annotators differ on {counted(differing, 'task')}. Took the ground truth, or else the last.")
    controls = {name: value for answer in results if answer for name, value in answer.items() if value}
    # A finished task with no span has no entity, which is a label too.
    blank: dict[str, Any] = {
        name: [] for name, value in controls.items() if is_list(value) and isinstance(value[0], Mapping)
    }
    labels = pd.DataFrame([{} if answer is None else blank | answer for answer in results], frame.index)
    return pd.DataFrame(frame["data"].tolist(), frame.index), labels


def _answers(annotation: Mapping[str, Any], declared: Declared) -> dict[str, Any]:
    others = {key: value for key, value in annotation.items() if key not in ("result", "was_cancelled", "ground_truth")}
    declared.skipped |= leaves(others, "annotations") if others else {}
    answers: dict[str, Any] = {}
    for result in annotation["result"] if is_list(annotation.get("result")) else ():
        value, name = result.get("value") or {}, result.get("from_name") or "label"
        key = next((key for key in _VALUES if value.get(key) is not None), None)
        if key == "labels" and value.get("start") is not None:
            answers.setdefault(name, []).append(dict(value))
        elif key == "taxonomy":
            answers[name] = [" / ".join(path) for path in value[key]]
        elif key:
            answers[name] = list(value[key]) if is_list(value[key]) else value[key]
        else:
            declared.skipped[f"annotations.result.{result.get('type')}"] = None
    return answers


def is_squad(frame: pd.DataFrame) -> bool:
    """Say whether the rows are articles, or paragraphs with their questions."""
    if "paragraphs" in frame.columns and len(frame):
        first = frame["paragraphs"].iloc[0]
        return is_list(first) and len(first) > 0 and isinstance(first[0], Mapping) and "qas" in first[0]
    return {"context", "qas"} <= set(frame.columns)


def flat_squad(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """Return a row for each question, with the fields of its paragraph and its article."""
    rows: list[dict[str, Any]] = []
    for index, article in zip(frame.index, frame.to_dict("records"), strict=True):
        try:
            for paragraph in article.get("paragraphs", [article]):
                around = {
                    key: value for key, value in (article | paragraph).items() if key not in ("paragraphs", "qas")
                }
                for asked in paragraph["qas"]:
                    answers = [] if asked.get("is_impossible") else list(asked.get("answers", ()))
                    own = {key: value for key, value in asked.items() if key != "is_impossible"}
                    known = {"question": asked["question"], "context": paragraph["context"], "answers": answers}
                    rows.append(around | own | known)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{source}, article {index}: this is not SQuAD's layout ({error}). Each paragraph needs a context and "
                "qas, and each of those a question and answers."
            ) from None
    return pd.DataFrame(rows)

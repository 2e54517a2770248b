"""SQuAD's JSON, whose articles hold paragraphs, which hold questions."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.data.values import is_list


def is_squad(frame: pd.DataFrame) -> bool:
    """Whether the rows are articles, or paragraphs with their questions."""
    if "paragraphs" in frame.columns and len(frame):
        first = frame["paragraphs"].iloc[0]
        return is_list(first) and len(first) > 0 and isinstance(first[0], Mapping) and "qas" in first[0]
    return {"context", "qas"} <= set(frame.columns)


def flat_squad(frame: pd.DataFrame, source: str) -> pd.DataFrame:
    """A row for each question, with the fields of its paragraph and its article."""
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

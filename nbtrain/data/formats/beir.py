"""A folder as BEIR lays it out: a corpus, queries, and judgements that say which passages answer which."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbtrain.core.errors import InputError, counted
from nbtrain.data.formats import delimited, json_records
from nbtrain.data.formats.reading import Reading
from nbtrain.data.values import as_numbers

_CHUNK_ROWS, _CHUNK_BYTES = 50_000, 64 << 20


def read_records(paths: Sequence[Path], reading: Reading) -> Iterator[dict[str, Any]]:
    """Yield each query with a passage that answers it. `paths` are the corpus, the judgements and the queries."""
    corpus, judgements, queries = paths
    judged: list[tuple[str, str]] = []
    unrelated = 0
    for chunk in delimited.read_chunks(judgements, reading, _CHUNK_ROWS, _CHUNK_BYTES):
        if chunk.shape[1] != 3:
            raise InputError(f"{judgements} must have three columns: query-id, corpus-id and score.")
        is_match = as_numbers(chunk.iloc[:, 2], f"Mend it in {judgements}") > 0
        judged += zip(chunk.iloc[is_match, 0], chunk.iloc[is_match, 1], strict=True)
        unrelated += int((~is_match).sum())
    asked = _texts(queries, {query for query, _ in judged}, reading)
    passages = _texts(corpus, {passage for _, passage in judged}, reading)
    reading.declared.roles["task"] = "embed"
    reading.declared.note(
        f"Joined {queries.name} and {corpus.name} by qrels/{judgements.name}, as BEIR lays them out."
        + f" Left out {counted(unrelated, 'judgement')} with a score of 0." * bool(unrelated)
    )
    yield from ({"query": asked.get(query), "positive": passages.get(passage)} for query, passage in judged)


def passage_of(record: Mapping[Any, Any]) -> str:
    return " ".join(str(record[name]).strip() for name in ("title", "text") if record.get(name))


def _texts(path: Path, wanted: set[str], reading: Reading) -> dict[str, str]:
    return {
        key: passage_of(record)
        for record in json_records.read_records(path, reading)
        if (key := str(record.get("_id", record.get("id")))) in wanted
    }

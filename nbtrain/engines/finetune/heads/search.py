"""What the heads that score passages for a query share: the passages that are searched, and the playground."""

from abc import abstractmethod
from typing import Any

import numpy as np

from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints, Source
from nbtrain.engines.finetune.data import Prepared, read_labelled
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.passages import corpus_of, read_passages, store_passages
from nbtrain.engines.finetune.tasks.search import Search
from nbtrain.training.context import Context


class SearchHead(Head):
    task: Search

    def __init__(self, task: Search, tokenizer: Any) -> None:
        super().__init__(task, tokenizer)
        self.passages: list[str] = []
        """What queries search, besides the passages of their own rows."""
        self.has_corpus = False
        """Whether the user gave those as a corpus."""

    @abstractmethod
    def scores(self, query: str, passages: list[str]) -> np.ndarray: ...

    def training_examples(
        self, split: Prepared | None, is_held: bool, options: FinetuneOptions, context: Context, findings: Findings
    ) -> tuple[Examples, Examples]:
        assert split
        self.passages, self.has_corpus = split.passages, bool(options.corpus or corpus_of(options.data))
        if context.is_main and self.passages:
            store_passages(self.passages, context.folder)
        return super().training_examples(split, is_held, options, context, findings)

    def evaluation_examples(self, source: Source, hints: ReadHints) -> Examples:
        rows, corpus = read_labelled(source, self.task, hints, Findings()), corpus_of(source)
        if corpus and corpus.name and self.task.searches:
            self.passages = read_passages(corpus, hints, self.task.text[1], self.task.passages_in(rows), Findings())
            self.has_corpus = True
        return self.to_evaluate(rows, None)

    def playground(self) -> dict[str, Any]:
        return super().playground() | {"fields": ["a text", "texts to compare it with, one a line"]}

    def ranking(self, texts: list[str]) -> list[tuple[str, float]]:
        """Return the lines of the playground's second box, by their score for the first."""
        passages = [line for line in texts[1].splitlines() if line.strip()]
        scores = self.scores(texts[0], passages).tolist() if passages else []
        return sorted(zip(passages, scores, strict=True), key=lambda pair: -pair[1])

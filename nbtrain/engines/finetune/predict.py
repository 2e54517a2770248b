"""Use a fine-tuned model, or any compatible one from the hub."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError, listing
from nbtrain.core.keywords import check_keywords
from nbtrain.core.option_types import Integer, Number
from nbtrain.data.corpus import corpus_hints, documents
from nbtrain.data.findings import Findings
from nbtrain.data.formats import squad
from nbtrain.data.labels import UNKNOWN
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables.columns import align_table, match_column
from nbtrain.data.tables.reader import read_table
from nbtrain.data.values import as_texts, is_missing
from nbtrain.engines.base import UNSEEN_LABEL_ROWS, Predictor
from nbtrain.engines.finetune.data.entities import entities
from nbtrain.engines.finetune.data.rows import read_labelled
from nbtrain.engines.finetune.model.embed import Embed
from nbtrain.engines.finetune.model.language import CausalLanguage, Language
from nbtrain.engines.finetune.model.loading import open_task
from nbtrain.engines.finetune.model.seq2seq import Seq2Seq
from nbtrain.engines.finetune.scores import Scored, intervals_of
from nbtrain.engines.kept_columns import with_kept
from nbtrain.engines.prompts import Prompt, texts_only
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.models.chat import alternating, chat_ids
from nbtrain.models.exports.onnx_runtime import OnnxModel
from nbtrain.models.notes import engine_of
from nbtrain.models.saving import standalone
from nbtrain.training.own_metrics import pairs_of
from nbtrain.training.ranks import torch_device
from nbtrain.training.reporter import plain
from nbtrain.training.tokens import Tokens

_PLAYGROUND_ATTENTION_TOKENS = 48


class FinetunePredictor(Predictor):
    def __init__(self, model: str, device: str, hints: ReadHints, *, trust_remote_code: bool = False) -> None:
        super().__init__()
        self._task = open_task(model, torch_device(device), trust_remote_code)
        self._task.check_cancelled = lambda: self.check_cancelled()
        self._hints = hints
        # What %finetune trained has learnt to continue plain text, whatever its tokenizer says.
        has_template = isinstance(self._task, CausalLanguage) and bool(self._task.tokenizer.chat_template)
        self._is_chat = has_template and engine_of(Path(model)) != "finetune"

    @property
    def headline(self) -> str:
        return self._task.headline

    def predict(self, source: Source, keep: Any = None, **options: Any) -> pd.DataFrame:
        """A row with no text gets no prediction, and keeps its place."""
        task = self._task
        check_keywords(task.predict, options, f"A {task.spec.task} model's predict", filled=1)
        if not task.writes:
            options = {name: _checked(name, value) for name, value in options.items() if value is not None}
        frame, columns, present = self._inputs(source)
        if present.any():
            predict = self._replies if self._is_chat else task.predict
            results = predict(frame.loc[present, columns], **options).set_axis(np.flatnonzero(present))
        else:
            results = pd.DataFrame({"prediction": pd.Series(dtype=object)})
        if not present.all() and task.spec.task != "regress":
            results = results.astype({"prediction": object})
        results = with_kept(results.reindex(range(len(frame))).set_axis(frame.index), frame, keep, source.name)
        if "confidence" in results:
            results.attrs["calibrated"] = bool(task.spec.calibration)
        return results

    def embed(self, source: Source, **options: Any) -> np.ndarray:
        """NaN for a row with no text."""
        check_keywords(self._task.embed, options, f"A {self._task.spec.task} model's embed", filled=1)
        frame, columns, present = self._inputs(source)
        width = self._task.model.config.get_text_config().hidden_size
        found = self._task.embed(frame.loc[present, columns], **options) if present.any() else np.empty((0, width))
        vectors = np.full((len(frame), found.shape[1]), np.nan, dtype=np.float32)
        vectors[present] = found
        return vectors

    def evaluate(self, source: Source) -> dict[str, Any]:
        scored, spec = self.evaluation(source), self._task.spec
        assert scored.predictions is not None
        unseen = 0
        if spec.task == "classify":
            unseen = int((scored.tally["truth"] == UNKNOWN).sum())
        elif spec.task == "multilabel":
            unseen = int((scored.tally["unseen"] > 0).sum())
        elif spec.task == "ner":
            kinds = {entity.kind for tag in spec.classes for entity in entities([tag])}
            unseen = sum(any(span["label"] not in kinds for span in row) for row in scored.predictions["truth"])
        metrics = scored.with_rows() | self.own_metrics(scored) | intervals_of(spec, scored.tally, self.headline)
        return metrics | ({UNSEEN_LABEL_ROWS: unseen} if unseen else {})

    def evaluation(self, source: Source) -> Scored:
        task = self._task
        if isinstance(task, Language):
            chunks = list(
                documents(
                    source, task.spec.text[0], self._hints, line_by_line=task.spec.line_by_line, findings=Findings()
                )
            )
            if not chunks:
                raise InputError(f"{source.name} is empty.")
            examples = task.with_texts(
                task.corpus_examples(Tokens.of(task.encode_documents(pd.concat(chunks))), source.name)
            )
        else:
            examples = task.examples(read_labelled(source, task.spec, self._hints, Findings()))
        scored = task.evaluate_outputs(examples, task.run_alone(examples, task.infer))
        if isinstance(task, Language) and self.metric_function:
            scored.compared = pairs_of(*zip(*task.run_alone(examples, task.guesses), strict=True))
        return scored

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        if isinstance(task := self._task, Seq2Seq):
            if len(task.spec.text) > 1:
                raise InputError(
                    f"This model reads {listing(task.spec.text)}. Give predict a table with those columns."
                )
            texts = texts_only(prompts, "it was trained on texts and their targets")
            return task.write(pd.DataFrame({task.spec.text[0]: texts}), decoding) if texts else []
        generator = self._language_model().generator
        return generator.continuations([self._prompt_ids(prompt) for prompt in prompts], decoding)

    def native(self) -> Any:
        return standalone(self._task.model)

    def playground(self) -> dict[str, Any]:
        """How the playground should look for this model."""
        spec = self._task.spec
        starters = {"lm": "Once upon a time", "mlm": "The weather today is [MASK]."}
        return {
            "mode": "chat" if self._is_chat else "generate" if spec.task == "lm" else "predict",
            "fields": ["a text", "texts to compare it with, one a line"] if spec.task == "embed" else spec.text,
            "starter": "" if self._is_chat else starters.get(spec.task, ""),
        }

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The playground's updates for what was typed."""
        task = self._task
        if isinstance(task, CausalLanguage) and self._is_chat:
            yield from task.generator.stream_replies(self._prompt_ids(alternating(texts)), decoding, str.strip)
            return
        most = min(most_tokens(task.model.config, _PLAYGROUND_ATTENTION_TOKENS), task.spec.max_length)
        if isinstance(task, CausalLanguage):
            ids = task.generator.encode(texts[0])
            yield from task.generator.stream(ids, decoding)
            yield {"attention": self_attention(task.model, task.tokenizer, {"input_ids": ids[:most]})}
            return
        frame = (
            pd.DataFrame([texts[:1]], columns=task.spec.text[:1])
            if isinstance(task, Embed)
            else pd.DataFrame([texts], columns=task.spec.text)
        )
        result = task.predict(frame).iloc[0]
        if isinstance(task, Embed):
            yield {
                "result": {"ranking": task.ranking(texts[0], [line for line in texts[1].splitlines() if line.strip()])}
            }
        else:
            yield {"result": plain(task.shown(texts, result))}
        if not isinstance(task.model, OnnxModel):
            yield {"attention": task.attention_of(frame, result, most)}

    def _prompt_ids(self, prompt: Prompt) -> list[int]:
        generator = self._language_model().generator
        if isinstance(prompt, str) and not self._is_chat:
            return generator.encode(prompt)
        return chat_ids(generator.tokenizer, alternating([prompt]) if isinstance(prompt, str) else prompt)

    def _replies(self, frame: pd.DataFrame, **decoding: Any) -> pd.DataFrame:
        texts = self.generate(list(as_texts(frame.iloc[:, 0])), **decoding)
        return pd.DataFrame({"prediction": [several if len(several) > 1 else several[0] for several in texts]})

    def _language_model(self) -> CausalLanguage:
        if not isinstance(self._task, CausalLanguage):
            raise InputError(
                f"generate is for --task lm and seq2seq, and this model does {self._task.spec.task}. Use predict."
            )
        return self._task

    def _inputs(self, source: Source) -> tuple[pd.DataFrame, list[str], np.ndarray]:
        """The table, the columns of it that the model reads, and which rows have them."""
        spec = self._task.spec
        hints = corpus_hints(self._hints, spec.text[0]) if isinstance(self._task, Language) else self._hints
        table = read_table(source, hints, known_columns=spec.text)
        if spec.task == "qa" and squad.is_export(table.frame):
            table.frame = squad.flattened(table.frame, table.name)
        if not len(table.frame):
            return table.frame.reindex(columns=table.frame.columns.union(spec.text)), spec.text, np.zeros(0, dtype=bool)
        if (
            spec.task == "ner"
            and table.frame.shape[1] > 1
            and source.frame is not None
            and all(map(str.isdigit, table.frame.columns))
        ):
            # A list of token lists arrives as a table with a column for each position.
            table.frame = pd.DataFrame(
                {"0": [row.dropna().tolist() for _, row in table.frame.iterrows()]}, index=table.frame.index
            )
        columns, names = spec.text, table.frame.columns
        if spec.task == "embed":  # One text has a vector, and two also have a similarity.
            is_pair = len(names) > 1 and (all(map(str.isdigit, names)) or match_column(table.frame, columns[:2][-1]))
            columns = columns[: 2 if is_pair else 1]
        known = columns if spec.task == "embed" and len(names) == 1 else spec.columns or columns
        table = align_table(table, columns, known, spec.label, from_file=source.frame is None)
        frame = table.as_written(columns)
        return frame, columns, ~np.any([is_missing(frame[name]) for name in columns], axis=0)


def _checked(name: str, value: Any) -> Any:
    try:
        return (Number(min=0, max=1) if name == "threshold" else Integer()).convert(value)
    except ValueError as error:
        raise InputError(f"{name} {error}") from None

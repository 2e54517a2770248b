"""Use a fine-tuned model, or any compatible one from the hub."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nbtrain.core.errors import InputError
from nbtrain.core.keywords import check_keywords
from nbtrain.data.corpus import corpus_hints, documents
from nbtrain.data.findings import Findings
from nbtrain.data.labels import UNKNOWN
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.tables import read_table
from nbtrain.data.tables.columns import align_table
from nbtrain.data.values import as_texts, is_missing
from nbtrain.engines.base import UNSEEN_LABEL_ROWS, Predictor
from nbtrain.engines.finetune.data.entities import entities
from nbtrain.engines.finetune.data.rows import read_labelled
from nbtrain.engines.finetune.model.language import CausalLanguage, Language
from nbtrain.engines.finetune.model.loading import open_task, save_task
from nbtrain.engines.prompts import Prompt
from nbtrain.models.attention import most_tokens, self_attention
from nbtrain.models.chat import alternating, chat_ids
from nbtrain.models.notes import engine_of
from nbtrain.training.progress import Evaluation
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

    def predict(self, source: Source, **options: Any) -> pd.DataFrame:
        """A row with no text gets no prediction, and keeps its place."""
        check_keywords(self._task.predict, options, f"A {self._task.spec.task} model's predict", filled=1)
        frame, present = self._inputs(source)
        if present.any():
            results = (self._replies if self._is_chat else self._task.predict)(frame[present], **options).set_axis(
                np.flatnonzero(present)
            )
        else:
            results = pd.DataFrame({"prediction": pd.Series(dtype=object)})
        if not present.all():
            results = results.astype(
                {"prediction": results["prediction"].dtype if self._task.spec.task == "regress" else object}
            )
        return results.reindex(range(len(frame))).set_axis(frame.index)

    def embed(self, source: Source) -> np.ndarray:
        """The mean of the last hidden states over each text's tokens. NaN for a row with no text."""
        task = self._task
        frame, present = self._inputs(source)
        if not present.any():
            return np.full((len(frame), task.model.config.hidden_size), np.nan, dtype=np.float32)
        examples = task.examples(frame[present], labelled=False)
        found = np.stack(
            task.run_alone(examples, lambda _, rows: list(task.forward(examples, rows, task.model.base_model)[1]))
        )
        vectors = np.full((len(frame), found.shape[1]), np.nan, dtype=np.float32)
        vectors[present] = found
        return vectors

    def evaluate(self, source: Source) -> dict[str, Any]:
        evaluation, spec = self.evaluation(source), self._task.spec
        assert evaluation.predictions is not None
        unseen = 0
        if spec.task == "classify":
            unseen = int((spec.labels.ids(evaluation.predictions["truth"]) == UNKNOWN).sum())
        elif spec.task == "ner":
            kinds = {entity.kind for tag in spec.classes for entity in entities([tag])}
            unseen = sum(any(span["label"] not in kinds for span in row) for row in evaluation.predictions["truth"])
        return evaluation.with_rows() | ({UNSEEN_LABEL_ROWS: unseen} if unseen else {})

    def evaluation(self, source: Source) -> Evaluation:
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
        return task.evaluate_outputs(examples, task.run_alone(examples, task.infer))

    def generate(self, prompts: list[Prompt], **decoding: Any) -> list[list[str]]:
        generator = self._language_model().generator
        return generator.continuations([self._prompt_ids(prompt) for prompt in prompts], decoding)

    def export(self, folder: Path) -> None:
        save_task(self._task, folder)

    def native(self) -> Any:
        return self._task.model

    def playground(self) -> dict[str, Any]:
        """How the playground should look for this model."""
        spec = self._task.spec
        starters = {"lm": "Once upon a time", "mlm": "The weather today is [MASK]."}
        return {
            "mode": "chat" if self._is_chat else "generate" if spec.task == "lm" else "predict",
            "fields": spec.text,
            "starter": "" if self._is_chat else starters.get(spec.task, ""),
        }

    def play(self, texts: list[str], decoding: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The playground's updates for what was typed."""
        task = self._task
        if isinstance(task, CausalLanguage) and self._is_chat:
            yield from task.generator.stream_replies(self._prompt_ids(alternating(texts)), decoding, str.strip)
            return
        if isinstance(task, CausalLanguage):
            ids = task.generator.encode(texts[0])
            yield from task.generator.stream(ids, decoding)
            inputs = {"input_ids": ids}
        else:
            frame = pd.DataFrame([texts], columns=task.spec.text)
            yield {"result": plain(_as_shown(task.spec.task, texts[0], task.predict(frame).iloc[0]))}
            shown = [text.replace("[MASK]", task.tokenizer.mask_token or "[MASK]") for text in texts]
            inputs = dict(task.tokenizer(*shown, return_attention_mask=False, verbose=False))
        most = min(most_tokens(task.model.config, _PLAYGROUND_ATTENTION_TOKENS), task.spec.max_length)
        yield {
            "attention": self_attention(task.model, task.tokenizer, {name: ids[:most] for name, ids in inputs.items()})
        }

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
            raise InputError(f"generate is for --task lm, and this model does {self._task.spec.task}. Use predict.")
        return self._task

    def _inputs(self, source: Source) -> tuple[pd.DataFrame, np.ndarray]:
        spec = self._task.spec
        hints = corpus_hints(self._hints, spec.text[0]) if isinstance(self._task, Language) else self._hints
        table = read_table(source, hints, known_columns=spec.text)
        if not len(table.frame):
            return pd.DataFrame(columns=spec.text), np.zeros(0, dtype=bool)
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
        table = align_table(table, spec.text, spec.columns or spec.text, spec.label, from_file=source.frame is None)
        frame = table.as_written(spec.text)
        return frame, ~np.any([is_missing(frame[name]) for name in spec.text], axis=0)


def _as_shown(task: str, text: str, result: pd.Series) -> dict[str, Any]:
    """A prediction as a headline, marked text, and groups of bars."""
    if task == "ner":
        pieces: list[list[Any]] = []
        done = 0
        for span in result["prediction"]:
            pieces += [[text[done : span["start"]], None], [span["text"], span["label"]]]
            done = span["end"]
        return {"pieces": [*pieces, [text[done:], None]]}
    if task == "mlm":
        return {
            "headline": result["prediction"],
            "bars": [[[fill["token"], fill["score"]] for fill in mask] for mask in result["fills"]],
        }
    if task == "regress":
        return {"headline": f"{result['prediction']:.4g}"}
    bars = [[str(name)[2:], value] for name, value in result.filter(regex="^p_").sort_values(ascending=False).items()]
    return {"headline": bars[0][0], "bars": [bars[:10]]}

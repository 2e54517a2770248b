"""The heads of causal and masked language models."""

import dataclasses
import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

from nbtrain.core.errors import InputError
from nbtrain.data.copies import folded
from nbtrain.data.findings import Findings
from nbtrain.data.sources import ReadHints, Source
from nbtrain.data.split import (
    Begun,
    SplitSettings,
    default_fraction,
    hold_out_unseen,
    overlap_left_out,
    sample_positions,
)
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.data import Prepared
from nbtrain.engines.finetune.heads.base import Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.language import Language, MaskedLanguage
from nbtrain.engines.forgetting import Forgetting, Speaker, replay_remedy
from nbtrain.engines.predictor import single_or_listed
from nbtrain.models.chat import alternating, chat_ids
from nbtrain.models.generation import Generator
from nbtrain.models.lora import without_wrapper
from nbtrain.models.tokenizers import length_limit
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally, pairs_of
from nbtrain.training.layout import IGNORED, Batch, model_inputs
from nbtrain.training.losses import TokenScorer, next_token_labels
from nbtrain.training.objective import on_device
from nbtrain.training.progress import WATCHED_ROWS
from nbtrain.training.reporter import Reporter, panel_table
from nbtrain.training.tokens import Encoded, Rows, Subset, Tokens, cached_tokens, padded, texts_key, tokenizer_key
from nbtrain.training.verdict import Baseline

_ANY_MASK = re.compile(r"\[MASK\]|<mask>", re.IGNORECASE)
_DEFAULT_EVAL_TOKENS, _KEY_CHARACTERS = 50_000, 200
_SHOWN_PROMPTS, _SHOWN_TOKENS, _GUESSED_TOKENS = 3, 48, 32


class LanguageHead(Head):
    """What causal and masked language models share. Their rows are blocks of a corpus, or its lines."""

    task: Language
    length_option = "block_size"
    predicts_tokens = shows_texts = True
    prompts: Sequence[str] = ()

    def attach(self, model: Any) -> None:
        super().attach(model)
        self.scorer = TokenScorer(without_wrapper(model))

    def training_examples(
        self, split: Prepared | None, is_held: bool, options: FinetuneOptions, context: Context, findings: Findings
    ) -> tuple[Examples, Examples]:
        tokens, survey = self._corpus_tokens(options.data, options, context, findings, options.split_settings)
        self.report_lengths(tokens, options, findings)
        chosen = sample_positions(len(tokens.lengths), options.limit if options.line_by_line else None, options.seed)
        held, scored = None, {}
        if isinstance(options.eval, Source):
            held_tokens, scored["evaluation"] = self._corpus_tokens(options.eval, options, context, findings)
            held = self.corpus_examples(held_tokens, options.eval.name)
        elif options.holds_out:
            values = survey.drop(columns="key").iloc[chosen] if options.shaping_columns else None
            values = (
                values.rename(columns={"split_0": options.split_by})
                if values is not None and options.split_by
                else values
            )
            total = int(tokens.lengths[chosen].sum(dtype=np.int64))
            trained = min(total, options.limit * self.task.max_length) if options.limit else total
            fraction = options.eval or min(
                default_fraction(len(chosen)) * trained / max(total, 1), _DEFAULT_EVAL_TOKENS / max(total, 1)
            )
            mask = hold_out_unseen(len(chosen), fraction, options.split_settings, values)
            scored["evaluation"] = survey.iloc[chosen[mask]]
            held, chosen = self.corpus_examples(Subset(tokens, chosen[mask]), "The held-out part"), chosen[~mask]
        if options.test:
            scored["test"] = self._corpus_tokens(options.test, options, context, Findings())[1]
        train = self._training_rows(tokens, chosen, options)
        seen = {side: survey["key"].iloc[chosen].isin(theirs["key"]).to_numpy() for side, theirs in scored.items()}
        if seen and options.begun.train_rows != len(train.lengths):  # A stage keeps the rows that it began with.
            settings = dataclasses.replace(options.split_settings, begun=Begun())
            train = self._training_rows(
                tokens, chosen[~overlap_left_out(seen, options.data.name, settings, findings)], options
            )
        if not options.line_by_line:
            findings.notes.append(
                f"Packed into blocks of {self.task.max_length:,} tokens: {len(train.lengths):,} to train on and "
                f"{len(held.tokens.lengths) if held else 0:,} to evaluate. Each block counts as a row."
            )
        watched = Subset(train, sample_positions(len(train.lengths), WATCHED_ROWS, options.seed))
        return Examples(train, pd.DataFrame()), self.with_texts(held or Examples(watched, pd.DataFrame()))

    def _training_rows(self, documents: Tokens, chosen: np.ndarray, options: FinetuneOptions) -> Rows:
        rows = self.corpus_examples(Subset(documents, chosen), options.data.name).tokens
        if options.line_by_line:
            return rows
        return Subset(rows, sample_positions(len(rows.lengths), options.limit, options.seed))

    def _corpus_tokens(
        self,
        source: Source,
        options: FinetuneOptions,
        context: Context,
        findings: Findings,
        split: SplitSettings | None = None,
    ) -> tuple[Tokens, pd.DataFrame]:
        """Return the tokens, and for each document the columns of the split and a `key` that its copies share.

        The text is read twice: once for the cache key and, only if that is new, once to tokenise it.
        """

        def read(into: Findings) -> Iterator[pd.DataFrame]:
            return self.task.documents(source, options.read_hints, into, split)

        survey = []
        total = 0

        def surveyed() -> Iterator[pd.DataFrame]:
            nonlocal total
            for chunk in read(findings):
                total += len(chunk)
                ends = (text[:_KEY_CHARACTERS] + text[_KEY_CHARACTERS:][-_KEY_CHARACTERS:] for text in chunk["text"])
                keys = pd.util.hash_array(np.array(list(map(folded, ends)), dtype=object))
                survey.append(chunk.drop(columns=["text", "ends"]).assign(key=keys))
                context.report.progress("Reading", done=total, unit="texts")
                yield chunk[["text", "ends"]]

        def encode() -> Iterator[Encoded]:
            done = 0
            for chunk in read(Findings()):
                context.report.progress("Tokenising", done=done, total=total, unit="texts")
                yield self.task.encode_documents(self.tokenizer, chunk)
                done += len(chunk)

        key = [
            "corpus",
            options.line_by_line and self.task.max_length,
            tokenizer_key(self.tokenizer),
            texts_key(surveyed()),
        ]
        if not total:
            raise InputError(f"{source.name} is empty.")
        return cached_tokens(context.cache, key, encode), pd.concat(survey)

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:
        self.prompts = options.prompts or ()

    def evaluation_examples(self, source: Source, hints: ReadHints) -> Examples:
        encoded = self.task.encode_documents(self.tokenizer, self.task.read_whole(source, hints))
        return self.with_texts(self.corpus_examples(Tokens.of(encoded), source.name))

    def compared(self, examples: Examples, each_row: Callable[..., list[Any]]) -> pd.DataFrame:
        return pairs_of(*zip(*each_row(partial(self.guesses, examples)), strict=True))

    def playground(self) -> dict[str, Any]:
        return super().playground() | {"starter": self.task.card_example}

    def corpus_examples(self, documents: Rows, source: str) -> Examples:
        rows = self.task.corpus_rows(self.tokenizer, documents)
        if not len(rows.lengths):
            raise InputError(f"{source} holds too little text to make one block. Give more text.")
        return Examples(rows, pd.DataFrame())

    def with_texts(self, examples: Examples) -> Examples:
        texts = [
            self.tokenizer.decode(examples.tokens.row(row).tolist()) for row in range(len(examples.tokens.lengths))
        ]
        return Examples(examples.tokens, pd.DataFrame({"text": texts}))

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.scorer.summed_loss(
            model, model_inputs(batch), batch["labels"], self.label_smoothing, batch["places"]
        )

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        """Return each row's summed loss, its tokens, and how many of those were the model's first choice."""
        inputs = on_device(self.batch(examples, rows, ())[0], self.model.device)
        labels = inputs.pop("labels")
        log_p, _, is_top = self.scorer.log_probabilities(self.model, inputs, labels)
        return torch.stack([-log_p.sum(1), (labels != IGNORED).sum(1), is_top.sum(1)], 1).tolist()

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        return dict(zip(("loss", "tokens", "right"), np.array(outputs).T, strict=True))

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        counts = tally["tokens"]
        return examples.frame.assign(tokens=counts.astype(int), score=np.exp(tally["loss"] / counts.clip(1)))

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        return [Baseline.before("perplexity", before)]

    @abstractmethod
    def guesses(self, examples: Examples, rows: np.ndarray) -> list[tuple[Any, Any]]:
        """Return each row's truth and prediction, for --metric."""

    def _openings(self, examples: Examples, words: int) -> list[str]:
        """Return the starts of a few evaluation texts, each from the beginning of a sentence."""
        starts = []
        for row in np.unique(np.linspace(0, len(examples.frame) - 1, _SHOWN_PROMPTS).astype(int)):
            text = self.tokenizer.decode(examples.tokens.row(row).tolist(), skip_special_tokens=True)
            begin = None if self.task.line_by_line else re.search(r"(?<=[.!?。\n])\s*(?=[A-Z\u4e00-\u9fff])", text)
            ids = self.tokenizer(text[begin.end() if begin else 0 :].strip(), add_special_tokens=False, verbose=False)[
                "input_ids"
            ]
            starts.append(self.tokenizer.decode(ids[: min(words, self.task.max_length // 2)]).rstrip("\ufffd"))
        return starts


class CausalHead(LanguageHead):
    auto_class = AutoModelForCausalLM
    own_fast_paths = ("packed",)
    _forgetting: Forgetting | None = None

    def configure(self, config: Any) -> None:
        # transformers would build BERT as a "causal" model that sees the token it is to predict.
        if type(config) in AutoModelForMaskedLM._model_mapping and not getattr(config, "is_decoder", False):
            raise InputError(
                f"A {config.model_type} model reads in both directions, so it cannot do --task lm. "
                "Use --task mlm, or a model such as distilbert/distilgpt2."
            )

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        inputs = self.inputs(examples, rows)
        batch = inputs | {"labels": next_token_labels(inputs["input_ids"], inputs["attention_mask"])}
        if self._forgetting and salt:  # Evaluation has no salt.
            batch = self._forgetting.with_replay(batch, (*salt, int(rows[0])))
        return batch, float((batch["labels"] != IGNORED).sum())

    def watch_forgetting(self, options: FinetuneOptions, context: Context) -> Forgetting | None:
        if options.from_scratch or options.tokenizer:
            return None
        tokenizer, ends = self.tokenizer, [self.tokenizer.eos_token_id] * (self.tokenizer.eos_token_id is not None)

        def prompt_ids(prompt: str) -> list[int]:
            return (
                chat_ids(tokenizer, alternating([prompt])) if tokenizer.chat_template else self.generator.encode(prompt)
            )

        speaker = Speaker(self.model, tokenizer, prompt_ids, ends, length_limit(self.model.config, tokenizer))
        self._forgetting = Forgetting(speaker, context, replay_remedy(options.replay), replay=options.replay)
        return self._forgetting

    @property
    def generator(self) -> Generator:
        return Generator(self.model, self.tokenizer, self.check_cancelled)

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        prompts = list(self.prompts) or self._openings(examples, 4)
        limit = length_limit(self.model.config, self.tokenizer)
        new = min(_SHOWN_TOKENS, limit // 2)
        encoded = [self.generator.encode(prompt)[-(limit - new) :] for prompt in prompts]
        texts = self.generator.continuations(
            encoded, {"do_sample": True, "top_p": 0.9, "max_new_tokens": new, "seed": 0}
        )
        rows = [[[[prompt, True], [text[0], None]]] for prompt, text in zip(prompts, texts, strict=True)]
        return [
            panel_table(
                "Sampled with the same seed at each step", pd.DataFrame(rows, columns=["prompt and continuation"])
            )
        ]

    def guesses(self, examples: Examples, rows: np.ndarray) -> list[tuple[Any, Any]]:
        generator, new = self.generator, min(_GUESSED_TOKENS, self.task.max_length // 2)
        halves = [
            (ids[: (len(ids) + 1) // 2], ids[(len(ids) + 1) // 2 :])
            for ids in (examples.tokens.row(row).tolist() for row in rows)
        ]
        texts = generator.continuations([first for first, _ in halves], {"do_sample": False, "max_new_tokens": new})
        return [
            (generator.text_after(first, rest[:new]), text[0])
            for (first, rest), text in zip(halves, texts, strict=True)
        ]

    def predict(self, frame: pd.DataFrame, **decoding: Any) -> pd.DataFrame:
        texts = self.generator.continuations(
            [self.generator.encode(text) for text in as_texts(frame[self.task.text[0]])], decoding
        )
        return pd.DataFrame({"prediction": single_or_listed(texts)})


class MaskedHead(LanguageHead):
    task: MaskedLanguage
    auto_class = AutoModelForMaskedLM

    def configure(self, config: Any) -> None:
        if self.tokenizer.mask_token is None or type(config) not in AutoModelForMaskedLM._model_mapping:
            raise InputError(
                f"A {config.model_type} model has no mask token, so it cannot do --task mlm. Use --task lm, "
                "or a model such as distilbert/distilbert-base-uncased."
            )

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        """A row's masks depend on the row and the salt alone, so evaluation hides the same tokens every time."""
        masked = [self._mask(examples.tokens.row(row), np.random.default_rng([*salt, row])) for row in rows]
        inputs = self.inputs(examples, rows)
        inputs["input_ids"] = torch.from_numpy(padded([ids for ids, _ in masked], self.tokenizer.pad_token_id))
        labels = torch.from_numpy(padded([labels for _, labels in masked], IGNORED))
        return inputs | {"labels": labels}, float((labels != IGNORED).sum())

    def _mask(self, ids: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Mask as BERT does: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""
        ordinary = np.flatnonzero(~np.isin(ids, self.tokenizer.all_special_ids))
        count = max(int(len(ordinary) * self.task.mlm_probability + random.random()), 1)
        chosen = random.permutation(ordinary)[:count]
        labels, ids = np.full(len(ids), IGNORED), ids.copy()
        labels[chosen] = ids[chosen]
        fate = random.random(len(chosen))
        ids[chosen[fate < 0.8]] = self.tokenizer.mask_token_id
        ids[chosen[fate > 0.9]] = random.integers(len(self.tokenizer), size=(fate > 0.9).sum())
        return ids, labels

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        prompts = [prompt if self._has_mask(prompt) else f"{prompt} [MASK]." for prompt in self.prompts]
        for opening in [] if prompts else self._openings(examples, 16):
            words = opening.split() or [""]
            words[len(words) // 2] = "[MASK]"
            prompts.append(" ".join(words))
        results = self.predict(pd.DataFrame({self.task.text[0]: prompts}))
        guesses = [
            "; ".join(", ".join(f"{fill['token']} {fill['score']:.2f}" for fill in mask) for mask in row)
            for row in results["fills"]
        ]
        return [panel_table("Filled masks", pd.DataFrame({"text": prompts, "first choices": guesses}))]

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        bars = [[[fill["token"], fill["score"]] for fill in mask] for mask in result["fills"]]
        return {"headline": result["prediction"], "bars": bars}

    def attention_of(self, frame: pd.DataFrame, result: pd.Series, most: int) -> Any:
        masked = frame.map(lambda text: _ANY_MASK.sub(self.tokenizer.mask_token, text))
        return super().attention_of(masked, result, most)

    def guesses(self, examples: Examples, rows: np.ndarray) -> list[tuple[Any, Any]]:
        inputs = on_device(self.batch(examples, rows, ())[0], self.model.device)
        labels, names = inputs.pop("labels"), self.tokenizer.convert_ids_to_tokens
        return [
            (names(truth[truth != IGNORED].tolist()), names(guess[truth != IGNORED].tolist()))
            for truth, guess in zip(labels, self.model(**inputs).logits.argmax(-1), strict=True)
        ]

    def _has_mask(self, text: str) -> bool:
        return bool(_ANY_MASK.search(text)) or self.tokenizer.mask_token in text

    @torch.no_grad()
    def predict(self, frame: pd.DataFrame, top_k: int = 5) -> pd.DataFrame:
        results = []
        mask, limit = self.tokenizer.mask_token, length_limit(self.model.config, self.tokenizer)
        for index, given in zip(frame.index, as_texts(frame[self.task.text[0]]), strict=True):
            self.check_cancelled()
            text = _ANY_MASK.sub(mask, given)
            inputs = self.tokenizer(text, return_tensors="pt", truncation=True, max_length=limit).to(self.model.device)
            places = inputs["input_ids"][0] == self.tokenizer.mask_token_id
            if not places.any() or places.sum() != text.count(mask):
                raise InputError(
                    f"Input {index} needs [MASK] where the word to fill is, within its first {limit} tokens."
                )
            scores, ids = self.model(**inputs).logits[0, places].float().softmax(-1).topk(top_k)
            fills = [
                [
                    {"token": self.tokenizer.decode([token]).strip(), "score": score}
                    for token, score in zip(*choices, strict=True)
                ]
                for choices in zip(ids.tolist(), scores.tolist(), strict=True)
            ]
            filled = "".join(part + choices[0]["token"] for part, choices in zip(text.split(mask), fills, strict=False))
            results.append(
                {"prediction": filled + text.rpartition(mask)[2], "score": float(scores[:, 0].prod()), "fills": fills}
            )
        return pd.DataFrame(results)

"""The heads that give one vector of logits for a row: for a class, for several labels, and for a number."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification

from nbtrain.core.errors import InputError
from nbtrain.core.text import figure
from nbtrain.data.findings import Findings
from nbtrain.data.labels import UNKNOWN
from nbtrain.data.split import sample_positions
from nbtrain.data.values import weights_of
from nbtrain.engines.finetune import lexical
from nbtrain.engines.finetune.heads.base import SHOWN_ROWS, Examples, Head
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.tasks.classify import RIVALS, Classify, confusion
from nbtrain.engines.finetune.tasks.multilabel import Multilabel, label_matrix, label_sets
from nbtrain.engines.finetune.tasks.regress import Regress, numbers_of
from nbtrain.engines.finetune.tasks.whole_text import PROBABILITY_COLUMNS, SHOWN_BARS, WholeText, likeliest, weakest
from nbtrain.models.mean_pooling import has_mean_pooling, pooled
from nbtrain.training.context import Context
from nbtrain.training.evaluation import Evaluation, Metrics, Tally
from nbtrain.training.fast_paths.layers import first_token_if_same
from nbtrain.training.layout import Batch, model_inputs
from nbtrain.training.linear_head import Losses, fit_linear_head
from nbtrain.training.reporter import Reporter, panel_table, with_row_names
from nbtrain.training.sharding import gathered
from nbtrain.training.verdict import Baseline

_REFITTED_ROWS, _SHOWN_SIDE = 5000, 96
_ROWS_TO_REPAY_A_TRIAL = 200


class WholeTextHead(Head):
    task: WholeText
    auto_class = AutoModelForSequenceClassification
    own_fast_paths = ("last-layer",)
    class_weights: np.ndarray | None = None
    own_loss: Callable[[torch.Tensor, torch.Tensor], Any] | None = None
    on_doubt: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None] | None = None
    """Is given each training batch's rows, with what `doubt` says of them."""

    @abstractmethod
    def label_tensor(self, targets: np.ndarray) -> torch.Tensor: ...

    @abstractmethod
    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return a loss for each row."""

    @abstractmethod
    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return how much the model disagrees with each label, and a number for what it would put instead."""

    @abstractmethod
    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        """Return what is kept of some rows' logits."""

    def target_matrix(self, targets: np.ndarray) -> np.ndarray:
        """Return the targets as rows x outputs, for a linear model to learn."""
        return targets.reshape(len(targets), -1).astype(float)

    def probe_losses(self, train: Examples, rows: np.ndarray, device: torch.device) -> Losses:
        """Return the training loss of these rows, summed over a row's outputs."""
        labels = self.label_tensor(train.targets[rows]).to(device)
        weights = torch.ones(len(rows)) if train.weights is None else torch.tensor(train.weights[rows]).float()
        weights = (weights / weights.mean() * labels[0].numel()).to(device)
        batch = {} if self.class_weights is None else {"class_weights": torch.tensor(self.class_weights).to(weights)}
        losses = self._own_losses if self.own_loss else self.losses
        return lambda logits, own: losses(logits, labels[own], batch) * weights[own]

    def for_own_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return logits, labels

    def unflattened(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return labels

    _has_folds = False

    def take_options(self, train: Examples, options: FinetuneOptions, context: Context, findings: Findings) -> None:
        self.own_loss, self._has_folds = options.loss, bool(options.folds)
        train.weights = weights_of(train.frame[options.weight]) if options.weight else None
        if options.class_weight:
            counts = np.bincount(train.targets, minlength=len(self.task.classes))
            self.class_weights = len(train.targets) / (len(counts) * counts.clip(1))

    def texts(self, frame: pd.DataFrame) -> pd.DataFrame:
        return self.task.with_gaps_blank(frame)[self.task.text_columns(frame)]

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.pad_token_id = getattr(self.tokenizer, "pad_token_id", None)

    def fit_output_layer(self, train: Examples, context: Context) -> bool:
        """Fit a head that has new outputs, on a model that an earlier run gave its pooling."""
        name, layer = self.output_layer(self.model)
        is_kept = name not in self.model.new_modules or getattr(self.model, "kept_outputs", torch.zeros(1)).all()
        if is_kept or not has_mean_pooling(self.model.config):
            return False
        context.report.progress("Fitting a linear head")
        rows = sample_positions(len(train.frame), _REFITTED_ROWS, 0)
        with context.preparing():
            self.model.eval()
            vectors = torch.from_numpy(self.embed(train.frame.iloc[rows])).to(layer.weight)
            fit_linear_head(
                layer, pooled(vectors, torch.zeros_like(vectors[0])), self.probe_losses(train, rows, vectors.device)
            )
        return True

    def default_lr(self, config: Any, options: FinetuneOptions) -> float:
        """A head that is fitted already sends back large gradients at once, which a deep model must take gently."""
        usual = super().default_lr(config, options)
        if not has_mean_pooling(config):
            return usual
        depth, batch = config.num_hidden_layers - 1, (options.batch_size or 16) / 16
        return float(f"{usual * min(6 / depth, 1) ** 0.5 * min(batch, 2):.2g}")

    def batch(self, examples: Examples, rows: np.ndarray, salt: Sequence[int]) -> tuple[Batch, float]:
        batch, weight = self.labels_of(examples, rows)
        return self.inputs(examples, rows) | batch, weight

    def labels_of(self, examples: Examples, rows: np.ndarray) -> tuple[Batch, float]:
        # Flat, since a layout pads whatever has the shape of the tokens.
        labels = self.label_tensor(examples.targets[rows]).flatten()
        batch = {"labels": labels, "rows": torch.from_numpy(rows.astype(np.int64))}
        weights = np.ones(len(rows)) if examples.weights is None else examples.weights[rows]
        if examples.weights is not None:
            batch["weights"] = torch.from_numpy(weights).float()
        if self.class_weights is not None:
            batch["class_weights"] = torch.from_numpy(self.class_weights).float()
            weights = weights * self.class_weights[examples.targets[rows]]
        return batch, float(weights.sum())

    def summed_loss(self, model: Any, batch: Batch) -> torch.Tensor:
        return self.loss_of(model(**model_inputs(batch)).logits.float(), batch, doubts=model.training)

    def loss_of(self, logits: torch.Tensor, batch: Batch, *, doubts: bool) -> torch.Tensor:
        labels = self.unflattened(batch["labels"], logits)
        if self.on_doubt and doubts:
            self.on_doubt(batch["rows"], *self.doubt(logits.detach(), labels))
        losses = self._own_losses(logits, labels, batch) if self.own_loss else self.losses(logits, labels, batch)
        return (losses * batch["weights"] if "weights" in batch else losses).sum()

    def logits_of(self, examples: Examples, rows: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        """Return the rows' logits, and their vectors for the map."""
        output, vectors = self.forward(examples, rows)
        return output.logits, vectors

    def infer(self, examples: Examples, rows: np.ndarray) -> Sequence[Any]:
        logits, vectors = self.logits_of(examples, rows)
        logits = logits.float().cpu().double()
        targets = None if examples.targets is None else examples.targets[rows]
        kept = self.read(logits, targets)
        if targets is not None:
            doubt, instead = self.doubt(logits, self.label_tensor(targets))
            kept |= {"doubt": doubt.numpy(), "instead": instead.numpy()}
        return [({name: values[row] for name, values in kept.items()}, vectors[row]) for row in range(len(rows))]

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        return {name: np.array([kept[name] for kept, _ in outputs]) for name in outputs[0][0]}

    def vectors(self, examples: Examples, outputs: list[Any]) -> list[np.ndarray]:
        return [vector for _, vector in outputs]

    def tally_of(self, frame: pd.DataFrame) -> Tally:
        examples = self.examples(frame, labelled=False)
        may_skip = "last-layer" in self.fast_paths and self.network is self.model
        repays_trial = may_skip and len(frame) >= _ROWS_TO_REPAY_A_TRIAL
        trial = torch.no_grad()(lambda: self.logits_of(examples, np.arange(4))[0])
        with first_token_if_same(self.model, trial) if repays_trial else nullcontext():
            return self.tally(examples, self.run_alone(examples, self.infer))

    def worst_rows(self, title: str, worst: pd.DataFrame, examples: Examples, rows: np.ndarray) -> dict[str, Any]:
        """Return a table of these rows' predictions, with thumbnails for any images."""
        if images := self.task.thumbnails(examples.frame.iloc[rows], _SHOWN_SIDE):
            worst = worst.assign(**{self.task.text[0]: np.array([{"image": image} for image in images])})
        return panel_table(title, with_row_names(worst))

    def simple_scores(self, train: Examples, held: Examples) -> dict[str, np.ndarray]:
        """Return simple models' scores for the held rows, by the words that lead up to their figures."""
        texts, asked = (lexical.texts_of(side.frame, self.task.text) for side in (train, held))
        rows = lexical.affordable_rows(texts, len(self.task.classes) or 1)
        scores = lexical.ridge_scores([texts[row] for row in rows], self.target_matrix(train.targets[rows]), asked)
        return {lexical.in_words(len(rows), len(texts)): scores}

    def _own_losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        assert self.own_loss
        given = self.for_own_loss(logits, labels)
        losses = self.own_loss(*given)
        if (
            not torch.is_tensor(losses)
            or losses.shape[:1] != logits.shape[:1]
            or losses.shape[1:] not in ((), given[0].shape[1:], (1,))
        ):
            got = f"the shape {tuple(losses.shape)}" if torch.is_tensor(losses) else f"a {type(losses).__name__}"
            raise InputError(
                f"--loss must return a tensor with a loss for each row, and for logits of shape "
                f'{tuple(given[0].shape)} it gave {got}. With torch\'s own losses, pass reduction="none".'
            )
        if torch.is_grad_enabled() and not losses.requires_grad:
            raise InputError("--loss returns a tensor with no gradient. Compute it from the logits, with torch alone.")
        losses = losses.reshape(len(logits), -1).mean(1)
        return losses * batch["class_weights"][labels] if "class_weights" in batch else losses


def with_best(results: pd.DataFrame, probabilities: np.ndarray, classes: list[Any], top_k: int | None) -> pd.DataFrame:
    if top_k is None:
        return results
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :top_k]
    best = {
        "top_labels": [[classes[number] for number in row] for row in order],
        "top_scores": np.take_along_axis(probabilities, order, 1).tolist(),
    }
    return pd.concat([results, pd.DataFrame(best)], axis=1)


class ClassifyHead(WholeTextHead):
    task: Classify

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.problem_type = "single_label_classification"

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return self.task.labels.ids(frame[self.task.label])

    def label_tensor(self, targets: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(targets)

    def target_matrix(self, targets: np.ndarray) -> np.ndarray:
        return (targets[:, None] == np.arange(len(self.task.classes))).astype(float)

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(
            logits, labels, batch.get("class_weights"), reduction="none", label_smoothing=self.label_smoothing
        )

    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a doubt that is above a half where another class is likelier than the given one."""
        probabilities = logits.softmax(-1)
        is_given = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
        of_rival, rival = probabilities.masked_fill(is_given, -1).max(-1)
        return (1 + of_rival - (probabilities * is_given).sum(-1)) / 2, rival

    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        probabilities, top = logits.softmax(-1).numpy(), logits.topk(min(RIVALS, logits.shape[1])).values
        kept = {
            "predicted": probabilities.argmax(1),
            "score": probabilities.max(1),
            "gaps": (top - top[:, :1]).float().numpy(),
        }
        # With many classes, the probabilities of all evaluation rows would take gigabytes.
        if targets is None or len(self.task.classes) <= PROBABILITY_COLUMNS:
            kept["probabilities"] = probabilities
        if targets is None:
            return kept
        of_truth = np.where(targets == UNKNOWN, 0, probabilities[np.arange(len(targets)), targets])
        return kept | {"truth": targets, "of_truth": of_truth, "of_positive": probabilities[:, self.task.positive or 0]}

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        # In the training spelling, so that truth == prediction means what it says.
        given = zip(tally["truth"], examples.frame[self.task.label], strict=True)
        truth = [cell if number == UNKNOWN else self.task.classes[number] for number, cell in given]
        return self.beside_texts(examples, truth, self._results(tally))

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.argsort(scored.tally["of_truth"], kind="stable")[:SHOWN_ROWS]
        worst = scored.predictions.loc[:, :"score"].iloc[rows].astype({"truth": str, "prediction": str})
        return [
            confusion(self.task, scored.tally, report),
            self.worst_rows("Worst-scored evaluation rows", worst, examples, rows),
        ]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        # Among classes of like size, the commonest outside a fold is the rarest within it.
        known = np.concatenate([train.targets, held.targets]) if self._has_folds else train.targets
        classes, commonest = len(self.task.classes), np.bincount(known).argmax()
        guesses = {"always guessing the commonest label gives": np.full(len(held.targets), commonest)}
        if classes <= PROBABILITY_COLUMNS:
            guesses |= {words: scores.argmax(axis=1) for words, scores in self.simple_scores(train, held).items()}
        return [
            Baseline.of(self.task.measures, "accuracy", {"truth": held.targets, "predicted": predicted}, words)
            for words, predicted in guesses.items()
        ]

    def predict(self, frame: pd.DataFrame, threshold: float | None = None, top_k: int | None = None) -> pd.DataFrame:
        tally = self.tally_of(frame)
        results = with_best(self._results(tally), tally["probabilities"], self.task.classes, top_k)
        if threshold is not None:
            results["prediction"] = results["prediction"].astype(object).where(results["confidence"] >= threshold, None)
        return results

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        bars = likeliest(result)
        sure = f", confidence {result['confidence']:.1%}" if self.task.calibration else ""
        return {"headline": bars[0][0] + sure, "bars": [bars]}

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        return {"classes": self.task.labels.names, "values": examples.targets}

    def _results(self, tally: Tally) -> pd.DataFrame:
        labels, probabilities = self.task.labels, tally.get("probabilities", np.empty((0, 0)))
        each = {f"p_{name}": column for name, column in zip(labels.names, probabilities.T, strict=False)}
        best = {"prediction": labels.take(tally["predicted"]), "score": tally["score"]}
        return pd.DataFrame(best | each | {"confidence": self.task.confidence(tally)})


class MultilabelHead(WholeTextHead):
    """A yes or a no for each label, each with its own threshold."""

    task: Multilabel

    def unflattened(self, labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return labels.view_as(logits)

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.problem_type = "multi_label_classification"

    @torch.no_grad()
    def start(self, model: Any, train: Examples, options: FinetuneOptions) -> None:
        """Begin a new head at each label's frequency, or its first hundreds of steps would go on learning that."""
        name, layer = self.output_layer(model)
        if layer.bias is not None and name in getattr(model, "new_modules", [name]):
            shares = (train.targets.sum(0) + 0.5) / (len(train.targets) + 1)
            with gathered(layer.bias):
                odds = torch.from_numpy(np.log(shares / (1 - shares))).to(layer.bias)
                is_kept = getattr(model, "kept_outputs", None)
                layer.bias.copy_(odds if is_kept is None else layer.bias.where(is_kept, odds))

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return label_matrix(label_sets(frame, self.task), self.task.labels)[0]

    def label_tensor(self, targets: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(targets).float()

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        smoothed = labels * (1 - self.label_smoothing) + self.label_smoothing / 2
        return torch.nn.functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)

    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the chance that the least likely of a row's yeses and noes is wrong, and which one that is."""
        doubt, label = (logits.sigmoid() - labels).abs().max(-1)
        return doubt, label

    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        kept = {"probabilities": logits.sigmoid().float().numpy()}
        if targets is None:
            return kept
        losses = torch.nn.functional.softplus(logits) - logits * self.label_tensor(targets)
        return kept | {"truth": targets, "loss": losses.mean(1).numpy()}

    def tally(self, examples: Examples, outputs: list[Any]) -> Tally:
        tally = super().tally(examples, outputs)
        if examples.targets is not None:
            tally["unseen"] = label_matrix(label_sets(examples.frame, self.task), self.task.labels)[1]
        return tally

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        labels, truth = self.task.labels, self._lists(tally["truth"])
        for row in np.flatnonzero(tally["unseen"]).tolist():
            written = pd.Series(label_sets(examples.frame.iloc[[row]], self.task)[0], dtype=object)
            truth[row] += written[labels.ids(written) < 0].tolist()
        results = self._results(tally["probabilities"], self.task.chosen_labels(tally["probabilities"]))
        return self.beside_texts(
            examples, truth, results if len(labels) <= PROBABILITY_COLUMNS else results.iloc[:, :2]
        )

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.argsort(-scored.tally["loss"])[:SHOWN_ROWS]
        worst = scored.predictions.loc[:, :"prediction"].iloc[rows]
        joined = {name: [", ".join(map(str, row)) for row in worst[name]] for name in ("truth", "prediction")}
        return [
            weakest(self.task.by_class(scored.tally)),
            self.worst_rows("Worst-scored evaluation rows", worst.assign(**joined), examples, rows),
        ]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        """Saying yes to everything is the best macro F1 that one fixed answer can get."""
        task = self.task
        truth = {"truth": held.targets, "unseen": label_matrix(label_sets(held.frame, task), task.labels)[1]}
        tallies = {"giving every row every label gives": truth | {"chosen": np.ones_like(held.targets)}}
        if len(task.classes) <= PROBABILITY_COLUMNS:
            for words, scores in self.simple_scores(train, held).items():
                tallies[words] = task.cross_fitted(truth | {"probabilities": scores}, held.frame)
        return [Baseline.of(task.measures, "f1", tally, words) for words, tally in tallies.items()]

    def predict(self, frame: pd.DataFrame, threshold: float | None = None, top_k: int | None = None) -> pd.DataFrame:
        probabilities = self.tally_of(frame)["probabilities"]
        chosen = self.task.chosen_labels(probabilities) if threshold is None else probabilities >= threshold
        return with_best(self._results(probabilities, chosen), probabilities, self.task.classes, top_k)

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        headline = ", ".join(map(str, result["prediction"])) or "No label"
        thresholds = dict(zip(self.task.labels.names, self.task.thresholds, strict=False))
        bars = [[name, chance, thresholds.get(name, 0.5)] for name, chance in likeliest(result, len(result))]
        shown = [bar for place, bar in enumerate(bars) if place < SHOWN_BARS or bar[1] >= bar[2]]
        return {"headline": headline, "bars": [shown]}

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        """Colour by each row's rarest label."""
        rarity = examples.targets / examples.targets.sum(0).clip(1)
        return {"classes": self.task.labels.names, "values": np.where(rarity.any(axis=1), rarity.argmax(1), -1)}

    def _lists(self, chosen: np.ndarray) -> list[list[Any]]:
        return [self.task.labels.take(np.flatnonzero(row)) for row in chosen]

    def _results(self, probabilities: np.ndarray, chosen: np.ndarray) -> pd.DataFrame:
        """`score` is the probability of the least likely of a row's yeses and noes."""
        probabilities = probabilities.astype(float)
        each = {f"p_{name}": column for name, column in zip(self.task.labels.names, probabilities.T, strict=True)}
        score = np.where(chosen, probabilities, 1 - probabilities).min(1)
        return pd.DataFrame({"prediction": self._lists(chosen), "score": score} | each)


class RegressHead(WholeTextHead):
    """Trains on standardised targets, so that one learning rate suits stars and house prices alike."""

    task: Regress
    is_rescaled_when_opened = True

    def start(self, model: Any, train: Examples, options: FinetuneOptions) -> None:
        if (earlier := Regress.load(Path(str(options.model)))) and not options.from_scratch:
            RegressHead(earlier, self.tokenizer).opened(model)
        self._standardise(model)

    def configure(self, config: Any) -> None:
        super().configure(config)
        config.id2label, config.label2id = {0: self.task.label}, {self.task.label: 0}
        config.problem_type = "regression"

    def targets(self, frame: pd.DataFrame) -> np.ndarray:
        return numbers_of(frame[self.task.label])

    def label_tensor(self, targets: np.ndarray) -> torch.Tensor:
        return torch.from_numpy((targets - self.task.target_mean) / self.task.target_spread).float()

    def losses(self, logits: torch.Tensor, labels: torch.Tensor, batch: Batch) -> torch.Tensor:
        return (logits[:, 0] - labels).square()

    def for_own_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._in_units(logits[:, 0]), self._in_units(labels)

    def doubt(self, logits: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return (logits[:, 0] - labels).abs(), self._in_units(logits[:, 0])

    def read(self, logits: torch.Tensor, targets: np.ndarray | None) -> Tally:
        return {"predicted": self._in_units(logits[:, 0]).numpy()} | ({} if targets is None else {"truth": targets})

    def predictions(self, examples: Examples, tally: Tally) -> pd.DataFrame:
        results = {"prediction": tally["predicted"], "score": abs(tally["predicted"] - tally["truth"])}
        return self.beside_texts(examples, tally["truth"], pd.DataFrame(results))

    def sample_tables(self, examples: Examples, scored: Evaluation, report: Reporter) -> list[dict[str, Any]]:
        assert scored.predictions is not None
        rows = np.argsort(-scored.predictions["score"].to_numpy(), kind="stable")[:SHOWN_ROWS]
        worst = scored.predictions.iloc[rows].rename(columns={"score": "error"})
        return [self.worst_rows("Largest errors", worst, examples, rows)]

    def baseline(self, train: Examples, held: Examples, before: Metrics) -> list[Baseline]:
        guesses = {"always guessing the mean gives": np.full(len(held.targets), train.targets.mean())}
        guesses |= {words: scores[:, 0] for words, scores in self.simple_scores(train, held).items()}
        return [
            Baseline.of(self.task.measures, "rmse", {"truth": held.targets, "predicted": predicted}, words)
            for words, predicted in guesses.items()
        ]

    def predict(self, frame: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"prediction": self.tally_of(frame)["predicted"]})

    def shown(self, texts: list[str], result: pd.Series) -> dict[str, Any]:
        return {"headline": f"{result['prediction']:.4g}"}

    def _in_units(self, standard: torch.Tensor) -> torch.Tensor:
        return standard * self.task.target_spread + self.task.target_mean

    def map_colours(self, examples: Examples) -> dict[str, Any]:
        return {"classes": None, "values": examples.targets}

    def _standardise(self, model: Any) -> None:
        """Make a last layer that speaks the user's units speak standard ones."""
        name, layer = _last_layer(model)
        if layer.bias is None:  # Nothing could carry the mean in the exported model.
            spread = float(np.hypot(self.task.target_mean, self.task.target_spread))
            self.task = dataclasses.replace(self.task, target_mean=0.0, target_spread=spread)
        if name not in getattr(model, "new_modules", [name]):
            rescale(layer, 1 / self.task.target_spread, -self.task.target_mean / self.task.target_spread)

    def require_exportable(self, format: str, dtype: torch.dtype) -> None:
        """Refuse a narrow output, which would round away the differences between large predictions."""
        bias, spread, limits = _last_layer(self.model)[1].bias, self.task.loss_scale, torch.finfo(dtype)
        usual = 0.0 if bias is None else abs(bias.item())
        if spread and limits.bits == 16 and (usual * limits.eps > 0.05 * spread or usual + 4 * spread > limits.max):
            raise InputError(
                f"This model predicts about {figure(usual)} ± {figure(spread)}, which 16 bits cannot hold closely "
                'enough. Leave out dtype, or for a small file use format="onnx" with quantization="int8".'
            )

    def opened(self, model: Any) -> None:
        """Make the last layer speak the user's units, so that the model needs nothing of ours."""
        task = self.task
        if (task.target_spread, task.target_mean) != (1, 0):
            rescale(_last_layer(model)[1], task.target_spread, task.target_mean)
        self.task = dataclasses.replace(
            task, target_mean=0.0, target_spread=1.0, loss_scale=task.loss_scale or task.target_spread
        )


def _last_layer(model: Any) -> tuple[str, Any]:
    return [
        (name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, torch.nn.Linear) and layer.out_features == 1
    ][-1]


@torch.no_grad()
def rescale(layer: Any, factor: float, shift: float) -> None:
    with gathered(*layer.parameters()):
        layer.weight *= factor
        if layer.bias is not None:
            layer.bias.mul_(factor).add_(shift)

"""Start from a linear head that is fitted to a frozen sentence encoder, so that tuning begins from a good model."""

import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModel

from nbtrain.core.files import digest, write_bytes
from nbtrain.data.findings import Findings
from nbtrain.data.values import as_texts
from nbtrain.engines.finetune.heads.base import Examples
from nbtrain.engines.finetune.heads.whole_text import WholeTextHead
from nbtrain.engines.finetune.model import head_of
from nbtrain.engines.finetune.options import FinetuneOptions
from nbtrain.engines.finetune.ridge import fit_ridge, standardised
from nbtrain.engines.finetune.tasks import sentence_files
from nbtrain.engines.finetune.tasks.base import Task, has_head
from nbtrain.engines.finetune.tasks.whole_text import WholeText
from nbtrain.models import loading
from nbtrain.models.bases import weights_sample
from nbtrain.models.mean_pooling import add_mean_pooling, can_pool, centred, pooled
from nbtrain.models.revisions import revision_of
from nbtrain.models.tokenizers import length_limit, load_config, load_tokenizer
from nbtrain.training.context import Context
from nbtrain.training.linear_head import fit_linear_head

_CHUNK_ROWS, _CHOOSING_ROWS, _MOST_ROWS = 500, 1000, 12_000
_MOST_CELLS = 4_000_000
"""Of rows x outputs, so that fitting takes seconds."""
_SHARE_OF_BUDGET = 0.45


def starts_from_vectors(options: FinetuneOptions) -> bool:
    """Say whether --model is a sentence encoder that is about to get its first head, and all of it will train."""
    is_plain = not (options.lora or options.from_scratch or options.deepspeed or options.tokenizer or options.teacher)
    if not is_plain or options.image or not issubclass(options.kind, WholeText) or len(options.text or ()) != 1:
        return False
    config = load_config(str(options.model), options.trust_remote_code)
    if not can_pool(config) or has_head(config, options.kind.architecture):
        return False
    declared = sentence_files.read(str(options.model))
    return bool(declared and declared.pooling == "mean" and not declared.unsupported)


@dataclass
class Probe:
    """The frozen vectors of a run's texts. They are cached, so the folds and the final model compute them once."""

    task: Task
    rows: pd.DataFrame
    """All that any stage of the run trains on."""
    is_trained: np.ndarray
    """Which of them this stage trains on."""
    options: FinetuneOptions
    context: Context
    device: torch.device

    def better_encoder(self) -> str:
        """Return whichever of --model and --rival-model has the vectors that predict this stage's labels better."""
        names, errors = [str(self.options.model), str(self.options.rival_model)], []
        head = head_of(self.task, None)
        assert isinstance(head, WholeTextHead)
        for name in names:
            rows, vectors = self._vectors(name, _CHOOSING_ROWS)
            targets = head.target_matrix(head.targets(self.rows.iloc[rows]))
            errors.append(fit_ridge(standardised(vectors), targets).error if len(rows) > 1 else 0.0)
        return names[self.context.ranks.broadcast(int(np.argmin(errors)))]

    def fit(self, head: WholeTextHead, train: Examples, name: str) -> tuple[np.ndarray, torch.Tensor]:
        """Give the head's model its pooling, and fit its output layer. Return those rows, with their new vectors."""
        layer = head.output_layer(head.model)[1]
        rows, means = self._vectors(name, min(_MOST_ROWS, _MOST_CELLS // layer.out_features))
        vectors = torch.from_numpy(means).to(layer.weight)
        add_mean_pooling(head.model, vectors.mean(0))
        self.context.report.progress("Fitting a linear head")
        own = (np.cumsum(self.is_trained) - 1)[rows]
        with self.context.preparing():
            fit_linear_head(layer, pooled(vectors, vectors.mean(0)), head.probe_losses(train, own, vectors.device))
        return own, centred(vectors, vectors.mean(0))

    def _vectors(self, name: str, most: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions of this stage's rows in a random sample, and their mean vectors."""
        context, budget, trust = self.context, self.options.max_time, self.options.trust_remote_code
        config, tokenizer = load_config(name, trust), load_tokenizer(name, trust)
        head = head_of(self.task.fitted_to_model(self.options, length_limit(config, tokenizer), Findings()), tokenizer)
        order = np.random.default_rng(self.options.seed).permutation(len(self.rows))[:most]
        parts: list[np.ndarray] = []
        version = weights_sample(Path(name)) if Path(name).is_dir() else revision_of(name)
        for start in range(0, len(order), _CHUNK_ROWS):
            is_late = bool(parts and budget and context.prepared > _SHARE_OF_BUDGET * budget)
            if context.ranks.broadcast(is_late):
                break
            context.report.progress(
                "Reading the texts with the frozen model", done=start, total=len(order), unit="rows"
            )
            chunk = self.rows.iloc[order[start : start + _CHUNK_ROWS]]
            key = digest([name, version, head.task.max_length, as_texts(head.texts(chunk).iloc[:, 0])])
            path = context.cache / "features" / key / "vectors.npy"
            if not path.exists():
                if head.model is None:
                    head.attach(loading.load_model(AutoModel, name, config, trust, loading.Use(self.device)).eval())
                with context.preparing():
                    np.save(saved := io.BytesIO(), head.embed(chunk))
                path.parent.mkdir(parents=True, exist_ok=True)
                write_bytes(path, saved.getvalue())
            parts.append(np.load(path))
        vectors = np.concatenate(parts)
        is_own = self.is_trained[order[: len(vectors)]]
        return order[: len(vectors)][is_own], vectors[is_own]

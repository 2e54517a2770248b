"""An engine of your own: a small PyTorch network that classifies the rows of a table.

Import this file, or paste it into a cell, and `%tabular DATA --label COLUMN` trains it in the background.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import pandas as pd
import torch
from torch import nn

import nbtrain
from nbtrain.core.options import Integer, option
from nbtrain.engines.table.data import TableOptions
from nbtrain.engines.table.engine import TableEngine
from nbtrain.training.evaluation import accuracy_of

Notes = dict[str, Any]
MOST_CATEGORIES = 50


@dataclass(frozen=True, kw_only=True)
class TabularOptions(TableOptions):
    width: int = option(64, Integer(), "Units in each hidden layer.", group="Model")


class Tabular(TableEngine):
    name = "tabular"
    summary = "Classify the rows of a table with a small network."
    options = TabularOptions
    measures: ClassVar = {"accuracy": accuracy_of()}

    def describe(self, rows: pd.DataFrame, labels: pd.Series, options: TabularOptions) -> Notes:
        """Learn from the training rows what the other methods need. It is saved with the model."""
        if labels.nunique() < 2:
            raise nbtrain.InputError(f"Every row has the same {labels.name}. A classifier needs two or more.")
        numbers = rows.select_dtypes("number").astype(float)
        others = rows.drop(columns=numbers.columns).astype(str)
        return {
            "classes": labels.drop_duplicates().tolist(),
            "means": numbers.mean().fillna(0).to_dict(),
            "spreads": numbers.std().replace(0, 1).fillna(1).to_dict(),
            "categories": {name: others[name].value_counts().index[:MOST_CATEGORIES].tolist() for name in others},
            "width": options.width,
        }

    def build(self, notes: Notes) -> nn.Module:
        inputs, width = len(notes["means"]) + sum(map(len, notes["categories"].values())), notes["width"]
        return nn.Sequential(
            nn.Linear(inputs, width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, len(notes["classes"])),
        )

    def encode(self, rows: pd.DataFrame, notes: Notes) -> torch.Tensor:
        """Standardise the numbers, with the mean for a missing one, and give each category a column."""
        columns = []
        for name, mean in notes["means"].items():
            numbers = pd.to_numeric(rows[name]).astype(float).fillna(mean).to_numpy()
            columns.append((numbers - mean) / notes["spreads"][name])
        for name, categories in notes["categories"].items():
            cells = rows[name].astype(str).to_numpy()
            columns += [cells == category for category in categories]
        return torch.stack([torch.tensor(column, dtype=torch.float32) for column in columns], dim=1)

    def targets(self, labels: pd.Series, notes: Notes) -> torch.Tensor:
        """Number the classes. One that training never showed gets -1."""
        return torch.tensor(pd.Index(notes["classes"]).get_indexer(labels))

    def losses(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(outputs, targets, reduction="none", ignore_index=-1)

    def predictions(self, outputs: torch.Tensor, notes: Notes) -> pd.DataFrame:
        scores, best = outputs.softmax(dim=1).max(dim=1)
        return pd.DataFrame({"prediction": [notes["classes"][number] for number in best], "score": scores.numpy()})

    def baselines(self, rows: pd.DataFrame, labels: pd.Series, held: pd.DataFrame) -> dict[str, Any]:
        return {"always guessing the commonest label": [labels.mode().iloc[0]] * len(held)}


nbtrain.register_engine(Tabular)

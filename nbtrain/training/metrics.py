"""Summaries of the data for the Data tab."""

import numpy as np
import pandas as pd


def histogram(values: np.ndarray, name: str, counted: str = "rows", bins: int = 10) -> pd.DataFrame:
    """Counts over ranges, with the long tail in the last one."""
    whole = np.issubdtype(values.dtype, np.integer)
    low, high = values.min(), values.max()
    edges = np.linspace(low, np.quantile(values, 0.99), bins + 1)[:-1]
    edges = np.unique(edges.astype(int) if whole else edges)
    counts = np.bincount(np.searchsorted(edges, values, side="right") - 1, minlength=len(edges))
    ends = [*(edges[1:] - whole), high]
    ranges = [
        f"{start:.5g}" if start == end else f"{start:.5g} – {end:.5g}" for start, end in zip(edges, ends, strict=True)
    ]
    return pd.DataFrame({name: ranges, counted: counts})

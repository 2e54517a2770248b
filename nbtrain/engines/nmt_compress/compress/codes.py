"""Compositional codes: each vector of a table is the sum of one vector from each of M codebooks of K."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

_ROUNDS, _FITTED_ROWS, _CHUNK_ROWS = 40, 50_000, 8192


@dataclass
class Coded:
    codes: torch.Tensor
    """Rows x M integers below K."""
    books: torch.Tensor
    """M x K x width."""

    def table(self) -> torch.Tensor:
        return summed(self.codes, self.books)


def summed(codes: torch.Tensor, books: torch.Tensor) -> torch.Tensor:
    return functional.embedding_bag(_flat(codes, books), books.flatten(0, 1), mode="sum")


def _flat(codes: torch.Tensor, books: torch.Tensor) -> torch.Tensor:
    return codes.long() + torch.arange(len(books), device=codes.device) * books.shape[1]


def relative_error(original: torch.Tensor, rebuilt: torch.Tensor) -> float:
    """Return the squared error over the table's variance: 0 is exact, and 1 is no better than the mean vector."""
    return float((original - rebuilt).square().sum() / (original - original.mean(0)).square().sum().clamp(min=1e-20))


@torch.no_grad()
def learn_codes(
    table: torch.Tensor,
    shape: tuple[int, int],
    seed: int,
    weights: torch.Tensor | None = None,
    on_round: Callable[[int, int, float], None] = lambda *_: None,
) -> Coded:
    """Quantise additively: choose each code given the others, fit all codebooks by least squares, and repeat.

    Noise that fades over the rounds shakes the codes out of poor optima. `weights` say which rows matter more.
    `on_round` gets the rounds done, their total and the error.
    """
    random = torch.Generator().manual_seed(seed)
    fitted = torch.randperm(len(table), generator=random)[:_FITTED_ROWS].sort().values.to(table.device)
    rows = table[fitted].float()
    weights = torch.ones_like(rows[:, 0]) if weights is None else weights[fitted] / weights[fitted].mean()
    codes = torch.randint(shape[1], (len(rows), shape[0]), generator=random).to(table.device)
    books = _fit_books(rows, codes, shape, weights)
    for done in range(1, _ROUNDS + 1):
        heat = max(1 - done / (0.85 * _ROUNDS), 0) ** 0.5
        spread = (rows - summed(codes, books)).square().mean(0).sqrt()
        noise = torch.randn(books.shape, generator=random).to(table.device) * spread * heat / shape[0] ** 0.5
        codes = _improve(rows, codes, books + 0.6 * noise, sweeps=2)
        books = _fit_books(rows, codes, shape, weights)
        on_round(done, _ROUNDS, relative_error(rows, summed(codes, books)))
    every = torch.zeros((len(table), shape[0]), dtype=torch.long, device=table.device)
    if len(rows) < len(table):
        every = _encode(table.float(), books, every)
    every[fitted] = _improve(rows, codes, books, sweeps=2)
    if len(rows) < len(table):
        books = _fit_books(table.float(), every, shape, torch.ones_like(table[:, 0]))
    return Coded(every, books)


def _encode(rows: torch.Tensor, books: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    """Start from each codebook's mean, so that the first choices are not fitted to arbitrary later ones."""
    centred = books - books.mean(1, keepdim=True)
    for start in range(0, len(rows), _CHUNK_ROWS):
        rest = rows[start : start + _CHUNK_ROWS] - books.mean(1).sum(0)
        for number, book in enumerate(centred):
            chosen = codes[start : start + _CHUNK_ROWS, number] = _nearest(rest, book)
            rest -= book[chosen]
    return _improve(rows, codes, books, sweeps=6)


def _nearest(rows: torch.Tensor, book: torch.Tensor) -> torch.Tensor:
    return torch.addmm(-0.5 * book.square().sum(1), rows, book.T).argmax(1)


def _improve(rows: torch.Tensor, codes: torch.Tensor, books: torch.Tensor, sweeps: int) -> torch.Tensor:
    for start in range(0, len(rows), _CHUNK_ROWS):
        part = codes[start : start + _CHUNK_ROWS]
        rest = rows[start : start + _CHUNK_ROWS] - summed(part, books)
        for _ in range(sweeps):
            for number, book in enumerate(books):
                rest += book[part[:, number]]
                part[:, number] = _nearest(rest, book)
                rest -= book[part[:, number]]
    return codes


def _fit_books(rows: torch.Tensor, codes: torch.Tensor, shape: tuple[int, int], weights: torch.Tensor) -> torch.Tensor:
    count = shape[0] * shape[1]
    offsets = torch.arange(shape[0], device=rows.device) * shape[1]
    # The ridge settles what the sum leaves free, such as a constant moved from one codebook to another.
    exact = "cpu" if rows.device.type == "mps" else rows.device  # Apple's GPUs have no float64.
    gram = 0.01 * torch.eye(count, dtype=torch.float64, device=exact)
    sums = torch.zeros((count, rows.shape[1]), dtype=torch.float64, device=exact)
    for start in range(0, len(rows), _CHUNK_ROWS):
        part = slice(start, start + _CHUNK_ROWS)
        used = rows.new_zeros((len(rows[part]), count)).scatter_(1, codes[part] + offsets, 1.0)
        weighted = (used * weights[part, None]).T
        gram += (weighted @ used).to(exact)
        sums += (weighted @ rows[part]).to(exact)
    return torch.linalg.solve(gram, sums).float().reshape(*shape, -1).to(rows.device)


def pack_codes(codes: torch.Tensor, size: int) -> torch.Tensor:
    """Return each row's codes in log2(size) bits apiece, lowest bit first, filled up to a whole byte."""
    bits = np.unpackbits(codes.cpu().numpy().astype(np.uint8)[..., None], 2, size.bit_length() - 1, "little")
    return torch.from_numpy(np.packbits(bits.reshape(len(codes), -1), 1, "little"))


def unpack_codes(packed: torch.Tensor, count: int, size: int) -> torch.Tensor:
    width = size.bit_length() - 1
    first_bits = torch.arange(count, device=packed.device) * width
    padded = functional.pad(packed, (0, 1)).int()
    # A code may straddle two bytes.
    pairs = padded[:, first_bits // 8] | (padded[:, first_bits // 8 + 1] << 8)
    return (pairs >> (first_bits % 8)) & (size - 1)


class CodedEmbedding(torch.nn.Module):
    """An embedding that holds only packed codes and codebooks."""

    packed: torch.Tensor

    def __init__(self, packed: torch.Tensor, books: torch.Tensor, zero_row: int | None) -> None:
        """`zero_row` stays exactly zero, as the row from which Marian's decoder starts must."""
        super().__init__()
        self.register_buffer("packed", packed)
        self.books = torch.nn.Parameter(books.contiguous())
        self.zero_row = zero_row
        self.num_embeddings, self.embedding_dim = len(packed), books.shape[2]

    def codes(self, ids: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        return unpack_codes(self.packed[ids], *self.books.shape[:2])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        vectors = summed(self.codes(ids.flatten()), self.books).view(*ids.shape, -1)
        return vectors if self.zero_row is None else vectors * (ids != self.zero_row)[..., None]

    @property
    def weight(self) -> torch.Tensor:
        """Return the whole table, built for the moment. Translating never asks for it."""
        return self(torch.arange(self.num_embeddings, device=self.packed.device))


class CodedHead(torch.nn.Module):
    """The output layer on the same codes: a word's score is the sum of its codebook vectors' scores."""

    def __init__(self, table: CodedEmbedding) -> None:
        super().__init__()
        self.table = table
        self._places: torch.Tensor | None = None

    @property
    def weight(self) -> torch.Tensor:
        return self.table.weight

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        books = self.table.books
        if self._places is None or self._places.device != books.device:
            self._places = _flat(self.table.codes(), books).int()
        scores = books.flatten(0, 1) @ hidden.flatten(0, -2).T
        logits = functional.embedding_bag(self._places, scores, mode="sum").T.contiguous()
        if self.table.zero_row is not None:
            logits[:, self.table.zero_row] = 0
        return logits.view(*hidden.shape[:-1], -1)

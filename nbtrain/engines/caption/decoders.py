"""The built-in decoders. docs/caption.md gives the interface, which a user's own class follows too.

Stored runs name this module when a user's class builds on one of these, so it keeps its place.
"""

import torch
from torch import nn
from torch.nn import functional

State = tuple[torch.Tensor, ...]


class ShowAndTell(nn.Module):
    """The image enters once, as the LSTM's first input (arXiv 1411.4555)."""

    usual: torch.Tensor

    def __init__(
        self, feature_size: int, vocab_size: int, embed_size: int, hidden_size: int, dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.register_buffer("usual", torch.zeros(feature_size))
        self.image = nn.Sequential(
            nn.LayerNorm(feature_size, elementwise_affine=False),
            nn.Dropout(dropout / 2),
            nn.Linear(feature_size, embed_size),
            nn.LayerNorm(embed_size),
        )
        self.words = nn.Sequential(nn.Embedding(vocab_size, embed_size), nn.Dropout(dropout / 2))
        self.lstm = nn.LSTM(embed_size, hidden_size, batch_first=True)
        self.output = nn.Sequential(nn.Dropout(dropout), nn.Linear(hidden_size, vocab_size))
        nn.init.normal_(self.words[0].weight, std=0.3)
        # The forget gate starts open, so that the image lasts through the caption.
        nn.init.constant_(self.lstm.bias_hh_l0[hidden_size : 2 * hidden_size], 2.0)

    def centre(self, features: torch.Tensor) -> None:
        """Centre the features on some training images.

        What all images share would otherwise drown what tells them apart.
        """
        self.usual.copy_(features.float().mean((0, 1)))

    def start(self, features: torch.Tensor) -> State:
        _, (hidden, cell) = self.lstm(self.image(features.mean(1, keepdim=True) - self.usual))
        return hidden[0], cell[0]

    def step(self, words: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        outputs, (hidden, cell) = self.lstm(self.words(words[:, None]), (state[0][None], state[1][None]))
        return self.output(outputs[:, 0]), (hidden[0], cell[0])

    def forward(self, features: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([self.image(features.mean(1, keepdim=True) - self.usual), self.words(words)], dim=1)
        return self.output(self.lstm(inputs)[0][:, 1:])


class ShowAttendAndTell(nn.Module):
    """Soft attention over the grid, with a gate on what it saw and a deep output (arXiv 1502.03044)."""

    def __init__(
        self, feature_size: int, vocab_size: int, embed_size: int, hidden_size: int, dropout: float = 0.5
    ) -> None:
        super().__init__()
        attention_size = max(hidden_size // 2, 1)
        # Narrowing the features once makes every word's step several times cheaper.
        self.narrow = nn.Sequential(
            nn.LayerNorm(feature_size, elementwise_affine=False),
            nn.Linear(feature_size, hidden_size),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.keys, self.score = nn.Linear(hidden_size, attention_size), nn.Linear(attention_size, 1, bias=False)
        self.first = nn.Linear(hidden_size, 2 * hidden_size)
        self.words = nn.Sequential(nn.Embedding(vocab_size, embed_size), nn.Dropout(dropout / 2))
        self._parts = [attention_size, hidden_size, 4 * hidden_size]
        self.from_hidden = nn.Linear(hidden_size, sum(self._parts))
        self.from_word = nn.Linear(embed_size, 4 * hidden_size, bias=False)
        self.from_seen = nn.Linear(hidden_size, 4 * hidden_size, bias=False)
        self.output = nn.Sequential(
            nn.Dropout(dropout),
            nn.Linear(2 * hidden_size, hidden_size),
            nn.Tanh(),
            nn.Dropout(dropout / 2),
            nn.Linear(hidden_size, vocab_size),
        )
        nn.init.normal_(self.words[0].weight, std=0.3)

    def start(self, features: torch.Tensor) -> State:
        values = self.narrow(features)
        return *self.first(values.mean(1)).tanh().chunk(2, dim=1), self.keys(values), values

    def step(self, words: torch.Tensor, state: State) -> tuple[torch.Tensor, State, torch.Tensor]:
        outputs, state, attention = self._advance(self.from_word(self.words(words)), state)
        return self.output(outputs), state, attention

    def forward(self, features: torch.Tensor, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        state, outputs, attentions = self.start(features), [], []
        for from_word in self.from_word(self.words(words)).unbind(1):
            output, state, attention = self._advance(from_word, state)
            outputs.append(output)
            attentions.append(attention)
        return self.output(torch.stack(outputs, 1)), torch.stack(attentions, 1)

    def _advance(self, from_word: torch.Tensor, state: State) -> tuple[torch.Tensor, State, torch.Tensor]:
        hidden, cell, keys, values = state
        query, gate, from_hidden = self.from_hidden(hidden).split(self._parts, dim=1)
        attention = self.score(functional.relu(keys + query[:, None]))[..., 0].float().softmax(1)
        seen = gate.sigmoid() * (attention.to(values.dtype)[:, None] @ values)[:, 0]
        write, forget, new, show = (from_hidden + from_word + self.from_seen(seen)).chunk(4, dim=1)
        cell = (forget + 1).sigmoid() * cell + write.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        return torch.cat([hidden, seen], dim=1), (hidden, cell, keys, values), attention


DECODERS = {"attention": ShowAttendAndTell, "lstm": ShowAndTell}

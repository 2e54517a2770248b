"""A captioner with a decoder of your own: a GRU that starts from the mean of the image's features."""

import torch

import nbtrain

State = tuple[torch.Tensor]


class GruDecoder(torch.nn.Module):
    def __init__(self, feature_size: int, vocab_size: int, embed_size: int, hidden_size: int) -> None:
        super().__init__()
        self.first_state = torch.nn.Sequential(
            torch.nn.LayerNorm(feature_size), torch.nn.Linear(feature_size, hidden_size), torch.nn.Tanh()
        )
        self.words = torch.nn.Embedding(vocab_size, embed_size)
        self.cell = torch.nn.GRUCell(embed_size, hidden_size)
        self.logits = torch.nn.Linear(hidden_size, vocab_size)

    def start(self, features: torch.Tensor) -> State:
        return (self.first_state(features.mean(1)),)

    def step(self, words: torch.Tensor, state: State) -> tuple[torch.Tensor, State]:
        hidden = self.cell(self.words(words), state[0])
        return self.logits(hidden), (hidden,)


run = nbtrain.caption("sample:scenes", decoder=GruDecoder)
print(run.predictions[["truth", "prediction"]].head())

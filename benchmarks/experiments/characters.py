"""A sweep of a character-level transformer with warm-up, on the text of Python's own help topics."""

import math
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .common import Experiment, Record, Task, log
from .sweeps import rates_and_scales
from .torch_loops import evaluate, scaled

CHARACTERS, CONTEXT, WIDTH = 96, 16, 32
STEPS, WARM_UP, BATCH = 200, 25, 16


@cache
def windows() -> Tensor:
    """Pieces of the text that do not overlap, shuffled."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    pieces = (torch.tensor(list(text)) - 32).unfold(0, CONTEXT + 1, CONTEXT + 1)
    return pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(CHARACTERS, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, CHARACTERS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(CONTEXT))
        for block in self.blocks:
            x = block(x, self.mask, is_causal=True)
        return self.head(self.norm(x))


def next_character_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def warm_cosine(step: int) -> float:
    return min(1.0, (step + 1) / WARM_UP) * (0.55 + 0.45 * math.cos(math.pi * step / STEPS))


def train(lr: float, init_scale: float, seed: int) -> float:
    held, rest = windows()[:400], windows()[400:]
    torch.manual_seed(seed)
    model = scaled(Transformer(), init_scale)
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_cosine)
    for done, rows in enumerate(torch.randint(len(rest), (STEPS, BATCH)), 1):
        optimizer.zero_grad()
        next_character_loss(model(rest[rows, :-1]), rest[rows, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if done % 50 == 0:
            error = evaluate(model, next_character_loss, held[:, :-1], held[:, 1:])
            log("eval/loss", error, done)
    return error


def sweep(record: Record) -> Experiment:
    rates, scales = (1e-5, 1e-4, 1e-3, 1e-2, 2e-2, 1e-1, 1.0), (0.003, 0.7, 5, 50)
    return rates_and_scales(record, "transformer", train, Task(3.2, 2.35), rates, 2e-2, scales)

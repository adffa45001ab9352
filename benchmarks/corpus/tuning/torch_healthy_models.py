"""Healthy PyTorch models with parts that are zero, idle or flat by design."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import healthy
from .data import digits, topics
from .loops_torch import Adapter, Transformer, adam, cnn, fit, mlp, sgd


@healthy
def lora(seed: int) -> float:
    """Adapters with one factor at zero fit a trained network to mirrored digits."""
    torch.manual_seed(seed)
    base = mlp(64, 64, 10)
    fit(base, adam(base), digits(), seed, 200)
    base.zero_grad()
    model = nn.Sequential(Adapter(base[0]), nn.ReLU(), Adapter(base[2]))
    return fit(model, adam(model), digits().with_inputs(lambda x: x[:, ::-1].copy()), seed)


class ScaledResidual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch, self.scale = mlp(32, 32, 32), nn.Parameter(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.scale * self.branch(x)


@healthy
def residual_scales_start_at_zero(seed: int) -> float:
    """No branch gets a gradient until its scale has left zero."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), *(ScaledResidual() for _ in range(4)), nn.Linear(32, 10))
    return fit(model, adam(model), digits(), seed)


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))
        self.norm = nn.LayerNorm(32)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + F.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x)))


@healthy
def attention_key_bias(seed: int) -> float:
    """Softmax cancels the key's bias, whose gradient is only rounding error."""
    torch.manual_seed(seed)
    model = Transformer(depth=0)
    model.blocks.extend([Attention(), Attention()])
    return fit(model, adam(model), digits(8, 8), seed, 250)


@healthy
def always_blank_pixels(seed: int) -> float:
    """Digits sit in a blank frame, so three quarters of the first layer's weights get no gradient."""
    torch.manual_seed(seed)
    model = mlp(256, 48, 10)
    data = digits(8, 8).with_inputs(lambda x: F.pad(torch.from_numpy(x), (4, 4, 4, 4)).flatten(1).numpy())
    return fit(model, sgd(model), data, seed)


@healthy
def sparse_embeddings(seed: int) -> float:
    """Each step touches a few rows of a large embedding table."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.EmbeddingBag(10_000, 16, sparse=True), nn.Linear(16, 4))
    nn.init.normal_(model[0].weight, std=0.25)
    return fit(model, torch.optim.SGD(model.parameters(), 0.5), topics(1000), seed, 1000)


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(32, 6)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x)
        gate, choice = (logits + torch.randn_like(logits) if self.training else logits).softmax(-1).max(-1)
        output = x.clone()
        for index in choice.unique().tolist():
            rows = choice == index
            output[rows] += gate[rows, None] * self.experts[index](x[rows])
        return output


@healthy
def idle_experts(seed: int) -> float:
    """With top-1 routing and batches of 8, some experts do not run on a given step."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), Experts(), nn.GELU(), nn.Linear(32, 10))
    return fit(model, adam(model), digits(), seed, 300, size=8)


class Skippable(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = mlp(32, 32, 32, activation=nn.GELU)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x + 0.6 * self.branch(x)
        return x + self.branch(x) if torch.rand(()) < 0.6 else x


@healthy
def stochastic_depth(seed: int) -> float:
    """Each residual block is skipped on 40% of the steps."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), *(Skippable() for _ in range(4)), nn.Linear(32, 10))
    return fit(model, sgd(model, 0.02), digits(), seed, 400)


@healthy
def frozen_backbone_thawed_later(seed: int) -> float:
    """The head trains alone, then the convolutions join in."""
    torch.manual_seed(seed)
    model, data = cnn(), digits(1, 8, 8)
    optimizer = adam(model)
    model[:-1].requires_grad_(False)
    fit(model, optimizer, data, seed, 120)
    model.requires_grad_(True)
    return fit(model, optimizer, data, seed + 1, 180)


class PooledEncoder(nn.Module):
    """Returns every token's state and a pooled one, as BERT does."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(40, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
        self.pooler = nn.Sequential(nn.Linear(32, 32), nn.Tanh())

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states = self.block(self.embed(tokens))
        return states, self.pooler(states[:, 0])


class MeanClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.head = PooledEncoder(), nn.Linear(32, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.encoder(tokens)
        return self.head(states.mean(1))


@healthy
def unused_pooler(seed: int) -> float:
    """The encoder's pooler runs on every step, and nothing reads its output."""
    torch.manual_seed(seed)
    model = MeanClassifier()
    return fit(model, adam(model, 1e-3), topics(), seed, 150)


class GatedReader(nn.Module):
    """An LSTM written out, with its gates as modules and a forget gate that starts open."""

    def __init__(self) -> None:
        super().__init__()
        self.write, self.forget, self.read = (nn.Sequential(nn.Linear(48, 32), nn.Sigmoid()) for _ in range(3))
        self.candidate, self.head = nn.Sequential(nn.Linear(48, 32), nn.Tanh()), nn.Linear(32, 10)
        nn.init.constant_(self.forget[0].bias, 4.0)

    def forward(self, x: Tensor) -> Tensor:
        state = cell = x.new_zeros(len(x), 32)
        for row in x.unbind(1):
            both = torch.cat([row, state], -1)
            cell = self.forget(both) * cell + self.write(both) * self.candidate(both)
            state = self.read(both) * cell.tanh()
        return self.head(state)


@healthy
def lstm_gates_held_open(seed: int) -> float:
    """An LSTM's forget gate stays near 1, as it is meant to."""
    torch.manual_seed(seed)
    model = GatedReader()
    return fit(model, adam(model, 0.01), digits(4, 16), seed, 200)

"""Healthy PyTorch loops whose rates, gradients or losses look alarming."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from .. import healthy
from .data import digits, surface
from .loops_torch import Recurrent, Transformer, adam, batches, cnn, descend, evaluate, fit, mlp, sgd


@healthy
def warm_up_from_zero(seed: int) -> float:
    """A transformer's rate climbs from exactly 0 over the first 100 steps."""
    torch.manual_seed(seed)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, step / 100))
    return fit(model, optimizer, digits(8, 8), seed, 250, schedule=schedule)


@healthy
def warm_restarts(seed: int) -> float:
    """The rate falls to nearly 0 and jumps back every 100 steps."""
    torch.manual_seed(seed)
    model = cnn()
    optimizer = sgd(model)
    schedule = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 100)
    return fit(model, optimizer, digits(1, 8, 8), seed, 400, schedule=schedule)


@healthy
def fine_tuning_at_2e_5(seed: int) -> float:
    """Weights trained on the spot are fine-tuned at 2e-5 on slightly brighter digits."""
    torch.manual_seed(seed)
    model = mlp(64, 128, 64, 10, activation=nn.GELU)
    fit(model, adam(model), digits(), seed)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    return fit(model, optimizer, digits().with_inputs(lambda x: 0.8 * x + 0.2), seed + 1)


@healthy
def loss_scaler_skips_steps(seed: int) -> float:
    """Float16 gradients overflow whenever the scaler probes too high, and it skips those steps."""
    torch.manual_seed(seed)
    model, data = mlp(64, 32, 10), digits()
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=40)
    for x, y in batches(data, seed, 300):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return evaluate(model, data)


@healthy
def gradient_accumulation(seed: int) -> float:
    """Gradients add up over 8 small batches between steps."""
    torch.manual_seed(seed)
    model, data = mlp(64, 64, 10), digits()
    optimizer = sgd(model)
    for count, (x, y) in enumerate(batches(data, seed, 1200, size=8), 1):
        (F.cross_entropy(model(x), y) / 8).backward()
        if count % 8 == 0:
            optimizer.step()
            optimizer.zero_grad()
    return evaluate(model, data)


@healthy
def clipped_on_every_step_under_adam(seed: int) -> float:
    """Every gradient of an LSTM is clipped hard, and Adam does not care about the scale."""
    torch.manual_seed(seed)
    model, data = Recurrent(nn.LSTM(8, 32, batch_first=True)), digits(8, 8)
    optimizer = adam(model, 0.01)
    for x, y in batches(data, seed, 300):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return evaluate(model, data)


@healthy
def margin_loss_reaches_zero(seed: int) -> float:
    """Zeros and ones are separated by the margin, after which loss and gradients are exactly 0."""
    torch.manual_seed(seed)
    model, data = mlp(64, 32, 2), digits()
    train, test = data.y < 2, data.test_y < 2
    data = data._replace(x=data.x[train], y=data.y[train], test_x=data.test_x[test], test_y=data.test_y[test])
    return fit(model, sgd(model), data, seed, 400, loss=F.multi_margin_loss)


@healthy
def noisy_plateau(seed: int) -> float:
    """A regression reaches its noise floor early and stays there for 1,500 steps."""
    torch.manual_seed(seed)
    model = mlp(8, 32, 1)
    return fit(model, sgd(model, 0.005), surface(noise=0.5), seed, 2500)


@healthy
def policy_loss_reads_zero(seed: int) -> float:
    """With centred advantages and a ratio of 1, a policy with dropout learns from a loss of 0."""
    torch.manual_seed(seed)
    model, data = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 10)), digits()
    optimizer = adam(model)
    for x, y in batches(data, seed, 500, size=128):
        policy = torch.distributions.Categorical(logits=model(x))
        action = policy.sample()
        reward, log_p = (action == y).float(), policy.log_prob(action)
        ratio = (log_p - log_p.detach()).exp()
        descend(optimizer, -(ratio * (reward - reward.mean())).mean())
    return evaluate(model, data)


@healthy
def gan(seed: int) -> float:
    """Neither of a GAN's losses falls; the error is the distance between real and generated means."""
    torch.manual_seed(seed)
    generator, critic = mlp(4, 32, 2, activation=nn.LeakyReLU), mlp(2, 32, 1, activation=nn.LeakyReLU)
    generator_optimizer = torch.optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.999))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 4e-3, betas=(0.5, 0.999))
    centre = torch.tensor([1.5, -1.0])
    for _ in range(500):
        real, fake = centre + 0.5 * torch.randn(64, 2), generator(torch.randn(64, 4))
        descend(critic_optimizer, (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean())
        descend(generator_optimizer, F.softplus(-critic(fake)).mean())
    with torch.no_grad():
        return (generator(torch.randn(1000, 4)).mean(0) - centre).norm().item()


@healthy
def confident_logits(seed: int) -> float:
    """The training set is learned by heart, so logits grow large and gradients become tiny."""
    torch.manual_seed(seed)
    model, data = mlp(64, 64, 10, activation=nn.GELU), digits()
    return fit(model, adam(model, 0.01), data._replace(x=data.x[:300], y=data.y[:300]), seed, 1500)

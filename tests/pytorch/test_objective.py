"""What the autograd graph says of the kind of loss."""

import pytest
import torch
from torch.distributions import Categorical
from torch.nn import functional as F

from mlflow_gradhealth.frameworks.pytorch import graph, objective

ACTIONS, NUMBERS = torch.tensor([[0], [2], [1], [1]]), torch.tensor([0.5, -1.0, 2.0, 0.1])


def clipped(scores):
    ratio = (scores.log_softmax(1).gather(1, ACTIONS)[:, 0] - NUMBERS).exp()
    return -torch.min(ratio * NUMBERS, ratio.clamp(0.8, 1.2) * NUMBERS).mean()


LOSSES = {
    "ppo": (clipped, "policy"),
    "reinforce": (lambda s: -(Categorical(logits=s).log_prob(ACTIONS[:, 0]) * NUMBERS).mean(), "policy"),
    "from probabilities": (lambda s: (-Categorical(s.softmax(1)).log_prob(ACTIONS[:, 0]) * NUMBERS).sum(), "policy"),
    "q-learning": (lambda s: F.smooth_l1_loss(s.gather(1, ACTIONS).squeeze(1), NUMBERS), "critic"),
    "q-learning by hand": (lambda s: (NUMBERS - s.gather(1, ACTIONS)[:, 0]).pow(2).mean(), "critic"),
    "cross-entropy": (lambda s: F.cross_entropy(s, ACTIONS[:, 0]), None),
    "masked likelihood": (lambda s: -(s.log_softmax(1).gather(1, ACTIONS)[:, 0] * (NUMBERS > 0)).mean(), None),
    "regression": (lambda s: F.mse_loss(s[:, 0], NUMBERS), None),
    "bounded scale": (lambda s: (s - 1).exp().clamp(max=100.0).mean(), None),
}


@pytest.mark.parametrize(("loss_of", "kind"), LOSSES.values(), ids=LOSSES)
def test_the_loss_of_a_policy_or_a_critic_is_told_from_others(loss_of, kind):
    nodes, _ = graph.walk([loss_of(torch.nn.Linear(2, 3)(torch.ones(4, 2)))])
    assert [sighting.text for sighting in objective.reinforcement(nodes)] == ([kind] if kind else [])

"""A script that has never heard of MLflow, and forgets `zero_grad()`. Try: gradhealth run examples/plain_script.py"""

import torch
from torch import nn

x = torch.randn(256, 8)
y = x[:, :1] * x[:, 1:2]
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(100):
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}")

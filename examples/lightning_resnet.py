"""Trains a small ResNet with Lightning. Change its initialisation, and let the gate catch that:

python examples/lightning_resnet.py
python examples/lightning_resnet.py --init-std 1
gradhealth compare RUN_ID --fail-on warning
"""

import argparse

import lightning
import mlflow
import torch
from lightning.pytorch.loggers import MLFlowLogger
from sklearn.datasets import load_digits
from torch import nn

import mlflow_gradhealth


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(layer for _ in "ab" for layer in (nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1)))
        )

    def forward(self, x):
        return x + super().forward(x)


class ResNet(lightning.LightningModule):
    def __init__(self, init_std):
        super().__init__()
        self.save_hyperparameters()
        self.stem, self.blocks = nn.Conv2d(1, 16, 3, 2, 1), nn.Sequential(Block(), Block())
        self.head = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(256, 10))
        for weight in self.parameters():
            if init_std and weight.ndim > 1:
                nn.init.normal_(weight, std=init_std)

    def training_step(self, batch):
        x, y = batch
        return nn.functional.cross_entropy(self.head(self.blocks(self.stem(x))), y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 2e-3)


parser = argparse.ArgumentParser()
parser.add_argument("--init-std", type=float)
x, y = map(torch.tensor, load_digits(return_X_y=True))
loader = torch.utils.data.DataLoader(list(zip(x.float().view(-1, 1, 8, 8) / 16, y, strict=True)), 32, shuffle=True)

mlflow_gradhealth.autolog()
logger = MLFlowLogger("resnet", tracking_uri=mlflow.get_tracking_uri())
lightning.Trainer(max_epochs=2, logger=logger).fit(ResNet(parser.parse_args().init_std), loader)
print("RUN_ID", logger.run_id)

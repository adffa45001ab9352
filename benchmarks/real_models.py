"""Healthy training of real models must raise no warning: `python -m benchmarks.real_models`.

It downloads distilgpt2 and a ResNet-18 from the Hugging Face hub.
"""

import inspect
import pydoc_data.topics
import re
from functools import partial

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch.nn import functional as F

import mlflow_gradhealth

from .recording import RESULTS, Archive

TEXT = inspect.cleandoc(" ".join(pydoc_data.topics.topics.values()))[:200_000]  # Python's own reference manual
TIMM_TO_TRANSFORMERS = (
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)\.(\d)", lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers.{found[2]}"),
    (r"\.conv(\d)", lambda found: f".layer.{int(found[1]) - 1}.convolution"),
    (r"\.bn(\d)", lambda found: f".layer.{int(found[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def fit(model, lr, steps, loss_of):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(steps):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return loss.item()


def language_loss(model, tokens, batch, length):
    rows = tokens.unfold(0, length, 1)[torch.randint(len(tokens) - length, (batch,))]
    return model(rows, labels=rows).loss


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(TEXT, verbose=False).input_ids)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return fit(model, 2e-5, 60, partial(language_loss, model, tokens, 2, 32))


def resnet18():
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    for pattern, replacement in TIMM_TO_TRANSFORMERS:
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )
    model = transformers.ResNetForImageClassification(config)
    assert all(name.startswith("classifier") for name in model.load_state_dict(weights, strict=False).missing_keys)
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    images = F.interpolate(x.float().view(-1, 1, 8, 8) / 8 - 1, 32, mode="bilinear").expand(-1, 3, -1, -1)

    def loss():
        rows = torch.randint(len(y), (16,))
        return model(images[rows], labels=y[rows]).loss

    return fit(model, 3e-4, 80, loss)


def small_gpt():
    config = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=64, n_layer=3, n_head=4)
    model = transformers.GPT2LMHeadModel(config)
    return fit(model, 2e-3, 400, partial(language_loss, model, torch.tensor(list(TEXT.encode())), 8, 32))


if __name__ == "__main__":
    archive = Archive(RESULTS / "real-models")
    for train in (distilgpt2, resnet18, small_gpt):
        torch.manual_seed(0)
        run_id = archive.run_id(train.__name__, train)
        findings, loss = mlflow_gradhealth.diagnose(run_id), mlflow_gradhealth.history(run_id)["loss"]
        print(f"{train.__name__}: {findings.attrs['status']}, loss {loss[:10].mean():.2f} to {loss[-10:].mean():.2f}")
        for finding in findings.itertuples():
            print(f"  {finding.severity} {finding.rule}: {finding.message}")

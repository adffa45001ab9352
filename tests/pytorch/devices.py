"""The devices that tests run on. `make gpu-check` runs the cases named `cuda`, which skip without a GPU."""

import pytest
import torch

from mlflow_gradhealth.frameworks.pytorch import kernels

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
cuda_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
kernels_too = pytest.mark.parametrize(
    "device", ["cpu", "stand-in", pytest.param("cuda", marks=needs_gpu)], indirect=True
)


@pytest.fixture
def device(request, monkeypatch):
    """The stand-in is a CPU that is given an accelerator's kernels and its ring."""
    if request.param == "stand-in":
        monkeypatch.setattr(kernels, "on_host", lambda tensor: False)
    return request.param.replace("stand-in", "cpu")

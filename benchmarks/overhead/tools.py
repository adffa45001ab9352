"""How each tool is attached. Each gives back what to call between the backward pass and the update, if anything."""

import itertools
from functools import partial


def bare(model, optimizer):
    return None


def read_gradients(model, optimizer):
    import torch

    return lambda loss: torch._foreach_norm([parameter.grad for parameter in model.parameters()])


def by_hand(model, optimizer):
    import mlflow

    steps = itertools.count()
    return lambda loss: mlflow.log_metrics(
        {name: parameter.grad.norm().item() for name, parameter in model.named_parameters()}, next(steps)
    )


def wandb_watch(every, model, optimizer):
    import wandb

    run = wandb.init(mode="offline", settings={"console": "off", "x_disable_stats": True, "x_disable_meta": True})
    run.watch(model, log_freq=every)
    return lambda loss: run.log({"loss": loss.item()})


def trainscope(model, optimizer):
    from trainscope import TrainScope

    scope = TrainScope(model, optimizer).attach()
    return lambda loss: scope.step(loss.item())


def gradhealth(every, model, optimizer):
    import mlflow_gradhealth

    mlflow_gradhealth.autolog(log_every_n_steps=every)


KERAS_TOOLS = {
    "bare": bare,
    "gradhealth": partial(gradhealth, None),
    "gradhealth-each-step": partial(gradhealth, 1),
}
TORCH_TOOLS = KERAS_TOOLS | {
    "read-gradients": read_gradients,
    "by-hand": by_hand,
    "wandb-every-1000": partial(wandb_watch, 1000),
    "wandb-each-step": partial(wandb_watch, 1),
    "trainscope": trainscope,
}

"""Stable-Baselines3 agents, whose losses do not measure progress. Their error is the negated mean return."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from .common import Experiment, Record, Run, Task, log

RETURN = "rollout/ep_rew_mean"
SEEDS = (0, 1)


class LogReturn(BaseCallback):
    def _on_step(self) -> bool:
        if self.num_timesteps % 500 == 0 and self.model.ep_info_buffer:
            log(RETURN, mean_return(self.model), self.num_timesteps)
        return True


def mean_return(agent: BaseAlgorithm) -> float:
    return fmean(episode["r"] for episode in agent.ep_info_buffer)


def learn(agent: BaseAlgorithm, steps: int) -> float:
    return -mean_return(agent.learn(steps, LogReturn()))


def train_ppo(lr: float, seed: int) -> float:
    environments = make_vec_env("CartPole-v1", 4, seed)
    agent = PPO("MlpPolicy", environments, lr, n_steps=500, batch_size=100, stats_window_size=20, seed=seed)
    return learn(agent, 20_000)


def train_sac(lr: float, seed: int) -> float:
    """Smaller networks and a shorter horizon than the defaults, which need minutes to improve."""
    options = {"batch_size": 128, "gamma": 0.95, "tau": 0.02, "policy_kwargs": {"net_arch": [64, 64]}}
    return learn(SAC("MlpPolicy", "Pendulum-v1", lr, stats_window_size=3, seed=seed, **options), 2000)


def train_dqn(lr: float, seed: int) -> float:
    """The default target update, each 10,000 steps, is meant for Atari."""
    options = {"batch_size": 64, "target_update_interval": 250, "exploration_fraction": 0.2}
    return learn(DQN("MlpPolicy", "CartPole-v1", lr, stats_window_size=20, seed=seed, **options), 14_000)


def seeds(record: Record, name: str, train: Callable[..., float], lr: float) -> list[Run]:
    return [record(f"{name}/lr={lr:g}@{seed}", train, {"lr": lr}, seed=seed) for seed in SEEDS]


def healthy(name: str, train: Callable[..., float], lr: float, record: Record) -> Experiment:
    return Experiment({"in turn": seeds(record, name, train, lr)}, task=None)


ppo = partial(healthy, "ppo", train_ppo, 3e-4)
sac = partial(healthy, "sac", train_sac, 3e-3)
dqn = partial(healthy, "dqn", train_dqn, 1e-3)


def ppo_by_return(record: Record) -> Experiment:
    runs = [*seeds(record, "ppo", train_ppo, 3e-4), record("ppo/lr=3e-07@2", train_ppo, {"lr": 3e-7}, seed=2)]
    return Experiment({"in turn": runs}, Task(-22, -250), tags={"gradhealth.metric": RETURN, "gradhealth.mode": "max"})

"""One GRPO update: sample replies, score them, and make those that beat their group likelier."""

import functools
import logging
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from samerun import Handler, Update, log, seed, timer
from samerun.readers.splits import keyed_generator
from samerun.recipes.language import groups, samples
from samerun.recipes.language.config import Sampling
from samerun.recipes.language.experts import Router
from samerun.recipes.language.generation import generate
from samerun.recipes.language.groups import Group
from samerun.recipes.language.packing import Route

from .rewards import Reward, digests

logger = logging.getLogger(__name__)

Batch = Sequence[Group]

_STEPS_TO_WARN, _STEPS_BETWEEN_SAMPLES = 10, 10
_EPSILON = 1e-4  # beside a group's standard deviation, as in TRL


@dataclass(frozen=True)
class Rollout:
    tokenizer: Any
    sampling: Sampling
    seed: int
    rewards: dict[str, Reward]

    def __call__(self, step: int, count: int, model: Any, batch: Batch) -> list[Group]:
        """The groups with `count` scored replies each. An evaluation is step 0, so it always has the same streams."""
        keys = [(self.seed, "reply", step, each.index) for each in batch]
        with timer("sampling"):
            found = generate(
                model.eval(), [each.prompt for each in batch], self.sampling, keys, count=count, follows_config=False
            )
        scored = []
        for number, (group, key) in enumerate(zip(batch, keys, strict=True)):
            tokens, cut_off = map(list, zip(*found[number * count : (number + 1) * count], strict=True))
            texts = self.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            group = group.with_replies(tokens, texts=texts, cut_off=cut_off)
            seed(int(keyed_generator(*key).randint(2**32)))  # a reward may draw random numbers
            with timer("reward"):
                scores = {name: reward(group, texts, model.device) for name, reward in self.rewards.items()}
            scored.append(group.with_replies(tokens, scores=scores, rewards=list(map(_total, *scores.values()))))
        return scored

    def described(self, group: Group) -> str:
        more = group.more
        replies = [
            samples.reply(text, is_cut_off, f"Reply with reward {'none' if reward is None else f'{reward:.4g}'}")
            for text, reward, is_cut_off in zip(more["texts"], more["rewards"], more["cut_off"], strict=True)
        ]
        return samples.shown([samples.prompt(self.tokenizer, group.prompt), *replies])


def measured(batch: Batch) -> dict[str, list[float]]:
    """By name, a number for each reply that has one."""
    names = batch[0].more["scores"] if len(batch[0].more["scores"]) > 1 else ()
    found = {
        "reward": [reward for each in batch for reward in each.more["rewards"]],
        **{f"reward/{name}": [score for each in batch for score in each.more["scores"][name]] for name in names},
        "length": [len(reply) for each in batch for reply in each.replies],
        "cut_off": [is_cut_off for each in batch for is_cut_off in each.more["cut_off"]],
    }
    return {name: [float(each) for each in values if each is not None] for name, values in found.items()}


class Grpo(Handler):
    """The update. As a handler, it counts the flat groups: those whose rewards are all equal, and so teach nothing."""

    def __init__(
        self, rollout: Rollout, count: int, route: Route, beta: float, reference: Any, router: Router | None
    ) -> None:
        self.rollout, self.count, self.route = rollout, count, route
        self.beta, self.reference, self.router = beta, reference, router
        self._seen, self._sources = {"groups": 0, "flat": 0}, digests(rollout.rewards)

    def __call__(self, u: Update) -> None:
        batch = u.map(functools.partial(self.rollout, u.iteration, self.count))
        batch = [each.with_replies(each.replies, advantages=_advantages(each.more["rewards"])) for each in batch]
        useful = [each for each in batch if any(each.more["advantages"])]
        self._log(batch, len(batch) - len(useful), u.iteration)
        # A flat group has no gradient, so it is not run. But its tokens still count in the mean.
        run = useful if useful and not (self.beta or self.router) else batch
        step = functools.partial(self.loss, _tokens(run) / _tokens(batch))
        if self.router is None:
            u.backward(step, count_fn=self._count, batch=run)
        else:
            forward = functools.partial(groups.hidden_states, route=self.route)
            self.router.backward(u, step, self._count, "policy", forward, run)
        u.step()

    def loss(self, share: float, model: Any, batch: Batch) -> dict[str, Any]:
        """TRL's default, a mean over all tokens. The replies are this very model's, so there is nothing to clip."""
        temperature = self.rollout.sampling.temperature
        own = groups.log_probabilities(model, batch, self.route, temperature)
        pairs = [pair for each in batch for pair in zip(each.more["advantages"], each.replies, strict=True)]
        advantages = torch.tensor([advantage for advantage, reply in pairs for _ in reply], device=own.device)
        ratios = (own - own.detach()).exp()  # 1, with the gradient of the log-probability
        policy = -(advantages * ratios).mean() * share
        if not self.beta:
            return {"loss": policy}
        with torch.no_grad():
            reference = groups.log_probabilities(self.reference, batch, self.route, temperature)
        divergence = ((reference - own).exp() - (reference - own) - 1) * ratios
        return {"loss": {"policy": policy, "kl": self.beta * divergence.mean()}}

    def state_dict(self) -> dict[str, Any]:
        return {"seen": dict(self._seen), "sources": self._sources}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._seen = dict(saved["seen"])
        for name, digest in saved["sources"].items():
            if self._sources.get(name, digest) != digest:
                logger.warning("The file of the reward %s has changed since the checkpoint, so the run may too.", name)

    def after_fit(self, trainer: Any) -> None:
        if 0 < self._seen["flat"] < self._seen["groups"]:
            logger.info("In %(flat)d of %(groups)d groups all rewards were equal, so those taught nothing.", self._seen)
        self._warn_if_all_flat()

    def _count(self, batch: Batch) -> Any:
        return dict.fromkeys(("policy", "kl"), _tokens(batch)) if self.beta else _tokens(batch)

    def _log(self, batch: Batch, flat: int, step: int) -> None:
        spreads = [_spread(each.more["rewards"]) for each in batch]
        for name, values in (measured(batch) | {"reward_std": spreads, "flat_groups": [flat / len(batch)]}).items():
            if values:
                log(f"train/{name}", statistics.fmean(values))
        if step % _STEPS_BETWEEN_SAMPLES == 1:
            log("samples/train", self.rollout.described(batch[spreads.index(max(spreads))]))
        self._seen = {"groups": self._seen["groups"] + len(batch), "flat": self._seen["flat"] + flat}
        if step == _STEPS_TO_WARN:
            self._warn_if_all_flat()

    def _warn_if_all_flat(self) -> None:
        if 0 < self._seen["flat"] == self._seen["groups"]:
            logger.warning(
                "In all %d groups so far, every reply had the same reward as the others, so the model has learned "
                "nothing. Read the samples in the report. A reward that gives partial credit, easier prompts, or a "
                "higher sampling.temperature or sampling.max_tokens may help.",
                self._seen["groups"],
            )


def _total(*scores: float | None) -> float | None:
    given = [each for each in scores if each is not None]
    return math.fsum(given) if given else None


def _spread(rewards: list[float | None]) -> float:
    given = [each for each in rewards if each is not None]
    return statistics.stdev(given) if len(given) > 1 else 0.0


def _advantages(rewards: list[float | None]) -> list[float]:
    if not (spread := _spread(rewards)):
        return [0.0] * len(rewards)
    mean = statistics.fmean(each for each in rewards if each is not None)
    return [0.0 if each is None else (each - mean) / (spread + _EPSILON) for each in rewards]


def _tokens(batch: Batch) -> int:
    return sum(len(reply) for each in batch for reply in each.replies)

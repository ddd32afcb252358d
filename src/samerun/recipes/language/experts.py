"""The loss that balances the load on a mixture's experts, taken over the global batch however that is split.

It is the Switch Transformer's, as in transformers: the sum over the experts of the share of tokens that each gets,
times its mean probability. The shares have no gradient, so once they are known the loss is a plain mean over tokens.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samerun import ConfigError, Update
from samerun.modeling import hub
from samerun.recipes.language import routes
from samerun.recipes.language.config import LanguageModel
from samerun.recipes.language.packing import Batch, Route

logger = logging.getLogger(__name__)

Step = Callable[[Any, Any], Any]

_WEIGHT_KEYS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class Router:
    weight: float
    top_k: int

    def backward(
        self, u: Update, step: Step, count: Callable[[Any], Any], name: str, forward: Step, batch: Any = None
    ) -> None:
        """`u.backward`, with the term "router" beside the step's loss, which gets `name` if it has none.

        `forward` runs the model on the same tokens as `step`. It counts the experts' tokens if the batch is split.
        """

        def load_of(model: Any, micro: Any) -> Tensor:
            with _recording(model) as logits:
                forward(model, micro)
            load = self.load(torch.cat(logits))
            return torch.cat([load[None], load.new_zeros(_size(micro) - 1, len(load))])  # u.map takes rows of samples

        sizes = u.map(lambda model, micro: [_size(micro)] * _size(micro), batch=batch)
        whole = None if sizes[0] == len(sizes) else u.map(load_of, batch=batch).sum(0)

        def balanced(model: Any, micro: Any) -> dict[str, Any]:
            with _recording(model) as by_layer:
                output = step(model, micro)
            logits = torch.cat(by_layer)
            share = self.loss(logits, self.load(logits) if whole is None else whole.to(logits.device))
            terms = output["loss"] if isinstance(output["loss"], dict) else {name: output["loss"]}
            # The trainer weights a term by its micro-batch's share of the samples, which this undoes.
            return {**output, "loss": terms | {"router": self.weight * share * len(sizes) / _size(micro)}}

        def named_count(micro: Any) -> Any:
            return counted if isinstance(counted := count(micro), dict) else {name: counted}

        u.backward(balanced, count_fn=named_count, batch=batch)

    def update_fn(self, step: Step, count: Callable[[Any], Any], route: Route) -> Callable[[Update], None]:
        """For a recipe whose batches come packed."""

        def update(u: Update) -> None:
            self.backward(u, step, count, "language", lambda model, micro: routes.hidden_states(model, micro, route))
            u.step()

        return update

    def load(self, logits: Tensor) -> Tensor:
        """How many of the rows each expert gets. There is a row for each token in each layer."""
        chosen = logits.detach().softmax(-1).topk(self.top_k).indices
        return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True).sum(0)

    def loss(self, logits: Tensor, load: Tensor) -> Tensor:
        """The part that these rows have in the loss of a batch with that `load`."""
        rows = load.sum() / self.top_k
        return len(load) * (load / rows * logits.float().softmax(-1).sum(0) / rows).sum()


def router_of(model: Any, options: LanguageModel) -> Router | None:
    """Warns of any auxiliary loss that the model's config asks for, and that is not this one."""
    config = model.config.get_text_config(decoder=True)
    key = next((key for key in _WEIGHT_KEYS if hasattr(config, key)), "")
    weight = getattr(config, key, 0) if options.router_weight is None else options.router_weight
    router = Router(weight, getattr(config, "num_experts_per_tok", 0)) if weight else None
    is_known = router is None or _matches_the_models_own(router, model)
    if options.router_weight and not is_known:
        raise ConfigError(
            f"model.router_weight is set, and a {type(model).__name__} has no load-balancing loss that samerun knows. "
            "Leave it out."
        )
    hub.warn_of_router_losses(model, options.name, applied=[key] * is_known)
    if router is not None and is_known:
        logger.info("Training adds the loss that balances the experts' load, with model.router_weight=%g.", weight)
    return router if is_known else None


@torch.no_grad()
def _matches_the_models_own(router: Router, model: Any) -> bool:
    with suppress(RuntimeError, TypeError, ValueError, AttributeError), hub.quiet_transformers():
        with _recording(model) as by_layer:
            output = model(input_ids=torch.arange(2, 10)[None], output_router_logits=True, use_cache=False)
        found = router.loss(logits := torch.cat(by_layer), router.load(logits))
        # A reward model has the same routers, but transformers gives it no loss to compare with.
        return router.top_k > 0 and (not model.can_generate() or bool(abs(found / output.aux_loss - 1) < 0.01))
    return False


@contextmanager
def _recording(model: Any) -> Iterator[list[Tensor]]:
    """The logits of each router that runs within the block."""
    logits: list[Tensor] = []

    def ask(module: Any, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {"output_router_logits": True}

    def keep(module: Any, args: Any, output: Any) -> None:
        logits.extend(each.flatten(0, -2) for each in output.router_logits)

    trunk = model.base_model
    with trunk.register_forward_pre_hook(ask, with_kwargs=True), trunk.register_forward_hook(keep):
        yield logits


def _size(micro: Any) -> int:
    return len(micro.examples if isinstance(micro, Batch) else micro)

"""A mixture of experts: the loss that balances their load, and their share in the MFU."""

import post_training
import pytest
import talkers
import tiny_recipes
import torch
import toys
import transformers
from post_training import SGD
from processes import succeed
from torch.nn.utils.rnn import pad_sequence
from torch.utils.flop_counter import FlopCounterMode

import samerun as sr
from samerun.recipes.lm.speed import flops_per_token
from samerun.tracking.folder import RunFolder

SIZES = {
    "Mixtral": {"num_local_experts": 4},
    "Qwen2Moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
}


def mixture(kind="Mixtral"):
    return talkers.saved(
        kind, template=talkers.TEMPLATE, router_aux_loss_coef=0.5, initializer_range=0.1, **SIZES[kind]
    )


@pytest.mark.parametrize(("kind", "micro_batch_size"), [("Mixtral", "null"), ("Mixtral", 2), ("Qwen2Moe", 3)])
def test_the_routers_loss_and_the_update_are_those_of_transformers_on_the_whole_batch(kind, micro_batch_size):
    words = [mixture(kind), tiny_recipes.chats(5, 7), *SGD, "train.lr=0.1", "train.steps=1", "data.valid_fraction=0"]
    experiment = talkers.experiment(*words, "optimizer.weight_decay=0", f"runtime.micro_batch_size={micro_batch_size}")
    ours = experiment.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False).model.state_dict()

    stock, examples = (
        transformers.AutoModelForCausalLM.from_pretrained("base"),
        [experiment.train.dataset[at] for at in range(7)],
    )
    start = {name: each.clone() for name, each in stock.state_dict().items()}
    tokens = pad_sequence([torch.tensor(each.tokens) for each in examples], True, -1)
    is_target = pad_sequence([torch.tensor(each.is_target) for each in examples], True)
    output = stock(tokens[:, :-1].clamp(min=0), attention_mask=tokens[:, 1:] >= 0, output_router_logits=True)
    language = torch.nn.functional.cross_entropy(output.logits[is_target[:, 1:]], tokens[is_target])
    (language + 0.5 * output.aux_loss).backward()
    torch.optim.SGD(stock.parameters(), lr=0.1).step()
    logged = [toys.curve("run", f"train/loss/{name}")[0] for name in ("language", "router")]
    assert logged == pytest.approx([language.item(), 0.5 * output.aux_loss.item()], rel=1e-5)
    post_training.assert_same_change(ours, stock.state_dict(), start)


@pytest.mark.long
@pytest.mark.parametrize("name", ["lm", "dpo", "kto", "reward", "grpo"])
def test_every_recipe_has_the_term_on_any_layout_and_resumes_to_the_same_bits(name, monkeypatch):
    own = ["lm", tiny_recipes.documents(20), "data.max_length=16"] if name == "lm" else post_training.recipe_for(name)
    words = ["train", *own, mixture(), *SGD, "train.lr=0.05", "train.steps=4", "train.batch_size=5"]
    words += ["checkpoints.every=2"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 4)
    assert toys.curve("whole", "train/loss/router") == pytest.approx([1] * 4, abs=0.2)  # an even load gives 0.5 x 2
    succeed(*words, "run_dir=split", "runtime.micro_batch_size=2", "runtime.recompute=true", "--procs", 2)
    post_training.assert_same_to_rounding("split", "whole")


def test_the_weight_turns_it_off_and_is_refused_for_a_model_without_experts():
    assert "update_fn" not in talkers.experiment(mixture(), talkers.echoes(), "model.router_weight=0").parts
    with pytest.raises(sr.ConfigError, match="no load-balancing loss"):
        talkers.experiment(talkers.saved(), talkers.echoes(), "model.router_weight=0.1")


@pytest.mark.parametrize("kind", SIZES)
def test_the_mfu_counts_the_operations_of_the_active_experts_as_torch_does(kind):
    model = talkers.model(kind, attn_implementation="eager", experts_implementation="eager", **SIZES[kind])
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(16)[None]).logits.sum().backward()
    assert 16 * flops_per_token(model, 16) == pytest.approx(counter.get_total_flops(), rel=0.01)

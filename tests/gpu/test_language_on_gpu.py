"""The kernels that only a GPU has, beside plain torch in float32."""

import pytest
import talkers
import tiny_recipes
import torch
import torch.nn.functional as F
import toys
from gpus import needs_cuda, waits_between
from torch._dynamo.utils import counters

from samerun.base import nested
from samerun.modeling import loss, varlen
from samerun.modeling.row_parts import parts_tensor
from samerun.recipes.language import generation, pretrained, routes
from samerun.recipes.language.config import Sampling
from samerun.recipes.language.packing import Example, Packer
from samerun.tracking.folder import RunFolder

pytestmark = needs_cuda


def assert_near(found, expected, share):
    for own, other in zip(found, expected, strict=True):
        assert (own - other).norm() < share * other.norm()


@pytest.mark.parametrize(("kind", "options"), [("GPT2", {}), ("Llama", {"num_key_value_heads": 1})])
def test_one_kernel_call_a_layer_gives_the_stock_states_and_gradients_in_bf16(kind, options):
    model, device = talkers.model(kind, **options).eval(), torch.device("cuda")
    examples = [Example([at % 100 for at in range(n)], [False] * 5 + [True] * (n - 5), [[7, 8, 9]]) for n in (9, 60)]

    def result(packer):
        batch = nested.to_device(packer(examples), device)
        with torch.autocast("cuda", torch.bfloat16):
            states, losses = routes.run(model.to(device), batch, packer.route, 0)
        ends = states[batch.ends].float()
        gradients = torch.autograd.grad(losses.smoothed + ends[..., 0].sum(), list(model.parameters()))
        return ends, torch.cat([each.flatten() for each in gradients])

    packer = routes.packer_for(model, 100)
    result(packer)  # which tries the kernel out
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found = result(packer)
    assert sum(event.name == "aten::_flash_attention_forward" for event in profile.events()) == 2
    assert_near(found, result(Packer("plain")), 0.03)


def test_attention_dropout_drops_its_share_and_the_backward_pass_drops_the_same():
    parts, torch_seed = parts_tensor([[10, 20, 14], [5, 15]]), torch.manual_seed
    torch_seed(0)
    query, key, value, upstream = (torch.randn(64, 4, 64, device="cuda").bfloat16().requires_grad_() for _ in range(4))

    def attend(value):
        torch_seed(1)
        return varlen.attend(query, key, value, parts, 0.25, None)[0]

    # With the identity for values, the output is the attention weights after dropout.
    is_kept = attend(torch.eye(64, device="cuda").bfloat16()[:, None].repeat(1, 4, 1)).transpose(0, 1) > 0
    visible = torch.block_diag(torch.ones(44, 44), torch.ones(20, 20)).tril().bool().cuda()
    visible[30:44, 10:30] = False
    assert not (is_kept & ~visible).any()
    assert is_kept[:, visible].float().mean().item() == pytest.approx(0.75, abs=0.03)
    q, k, v = (each.float().transpose(0, 1) for each in (query, key, value))
    weights = (q @ k.mT / 8).masked_fill(~visible, -torch.inf).softmax(-1) * is_kept / 0.75
    found, expected = attend(value), (weights @ v).transpose(0, 1)
    gradients = (torch.autograd.grad(each, (query, key, value), upstream.to(each.dtype)) for each in (found, expected))
    assert_near([found], [expected], 0.01)
    assert_near(*gradients, 0.02)


@pytest.mark.parametrize(
    ("dtype", "smoothing", "is_compiled"),
    [(torch.bfloat16, 0, True), (torch.bfloat16, 0.1, False), (torch.float16, 0, False), (None, 0, False)],
)
def test_the_loss_of_an_odd_vocabulary_in_several_chunks_is_torchs(dtype, smoothing, is_compiled):
    torch.manual_seed(0)
    head, count = torch.nn.Linear(64, 50257).cuda(), loss.targets_at_once(torch.device("cuda"), 50257) + 100
    states, targets = torch.randn(count, 64, device="cuda", requires_grad=True), torch.randint(50257, [count]).cuda()
    with torch.autocast("cuda", dtype, enabled=dtype is not None):
        found = loss.from_hidden_states(head, states, targets, smoothing, is_compiled).smoothed
    expected = F.cross_entropy(head(states), targets, label_smoothing=smoothing)
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    assert_near(*(torch.autograd.grad(each, [states, *head.parameters()]) for each in (found, expected)), 0.01)


@pytest.mark.parametrize(
    ("name", "precision"), [("lm", "auto"), ("dialogue", "auto"), ("dialogue with candidates", "auto"), ("lm", "null")]
)
def test_compiled_updates_share_two_graphs_wait_for_the_gpu_once_and_give_the_eager_losses(name, precision):
    recipe, *words = tiny_recipes.WORDS[name]()
    words += ["train.steps=30", "train.evaluate_every=never", f"runtime.mixed_precision={precision}"]
    torch.compiler.reset()
    counters.clear()
    for run in ("false", "true"):
        experiment = talkers.experiment(*words, f"runtime.compile={run}", recipe=recipe)
        trainer, train, _ = experiment.assembled(RunFolder(run))
        with waits_between(trainer, 10, 20) as waits:
            trainer.fit(train)
        assert len(waits) == 10, set(waits)
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (2, {})
    rounding = 1e-4 if precision == "null" else 5e-3
    assert toys.curve("true", "train/loss") == pytest.approx(toys.curve("false", "train/loss"), rel=rounding)


def test_the_sampler_draws_the_replies_that_it_draws_on_a_cpu():
    model, prompts = talkers.model(num_key_value_heads=1, initializer_range=0.3).eval(), [[5, 6, 7], [8], [9] * 20]
    pretrained.set_eos_tokens(model, list(range(1, 290, 12)))
    routes.packer_for(model, 100)
    arguments = prompts, Sampling(max_tokens=14, temperature=1.0, top_k=50), [(0,), (1,), (2,)]
    expected = generation.generate(model, *arguments, count=4)
    assert generation.generate(model.cuda(), *arguments, count=4) == expected

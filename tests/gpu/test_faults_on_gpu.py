"""What goes wrong only on a GPU is prevented, or explained."""

import pytest
import torch
import torch.nn.functional as F
import toys
from gpus import needs_cuda, on_two_ranks, python
from torch import nn

import samerun as sr

pytestmark = needs_cuda


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(64, 3 * 128)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(2, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


def attention_weights(precision, deterministic):
    """After training with an operation that has no deterministic kernel, and that the loss does not depend on."""

    def step(model, batch):
        output = model(batch[0]).float()
        torch.histc(output.detach())
        return (output - 1).square().mean()

    sr.seed(0)
    model, runtime = Attending(), sr.Runtime(mixed_precision=precision, deterministic=deterministic)
    toys.trainer(None, model, step_fn=step, runtime=runtime, batch_size=2).fit((torch.randn(4, 2048, 64),))
    return model.state_dict()


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_auto_names_an_operation_that_is_not_deterministic_once_and_keeps_attention_exact(precision, caplog):
    first = attention_weights(precision, "auto")
    (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert "histc" in warning
    assert "only to rounding" in warning
    toys.assert_identical(first, attention_weights(precision, "auto"))


def test_true_makes_it_an_error_and_false_is_silent(caplog):
    attention_weights(None, False)
    assert "deterministic" not in caplog.text
    with pytest.raises(RuntimeError, match="histc"):
        attention_weights(None, True)


def test_a_run_that_began_without_determinism_and_bf16_keeps_that_and_says_so(caplog):
    def make(**options):
        return toys.trainer("run", runtime=sr.Runtime(**options))

    toys.paused_at(make(deterministic=False), 4).fit(toys.Noisy(40))
    make(mixed_precision="auto").fit(toys.Noisy(40))
    first, second = (each["layout"] for each in toys.record("run")["starts"])
    assert first == second
    assert "began with deterministic=False" in caplog.text


def test_the_state_that_adagrad_makes_at_once_moves_with_the_model():
    for device in ("cpu", "cuda"):
        model = toys.plain_net()
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)
        toys.trainer(device, model, optimizer, runtime=sr.Runtime(device=device)).fit(toys.points(40))
    torch.testing.assert_close(toys.weights("cuda"), toys.weights("cpu"))


CHECK = """
import torch, samerun as sr
from torch import nn
{touch}

def build():
    sr.seed(0)
    layers = [nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 144, 3)]
    model, data = nn.Sequential(*layers), (torch.randn(64, 32, 16, 16), torch.randint(3, [64]))
    torch.set_float32_matmul_precision("high")
    optimizer = torch.optim.AdamW(model.parameters())
    return sr.Trainer(model, optimizer, loss_fn=nn.CrossEntropyLoss(), batch_size=16, epochs=2), data

assert sr.check(build, steps=2).passed
"""


@pytest.mark.parametrize("touch", ["", "torch.cuda.is_available()", "torch.ones(1).cuda()"])
def test_check_passes_a_correct_program_that_uses_tf32_whether_or_not_cuda_was_touched(touch):
    done = python(CHECK.format(touch=touch))
    assert done.returncode == 0, done.stdout + done.stderr


def test_two_ranks_on_one_gpu_are_refused_at_the_start_with_one_traceback():
    done = on_two_ranks("import toys, samerun as sr\ntoys.trainer(runtime=sr.Runtime(device='cuda:0'))")
    assert done.stderr.count("Ranks 0 and 1 were both given the GPU cuda:0") == 1, done.stderr


SHARING_BY_GLOO = "import ranks, tagging, toys, torch\ntorch.distributed.init_process_group('gloo')\n"


def test_ranks_that_have_queued_the_same_work_behind_a_stuck_kernel_are_found():
    trainer = "toys.trainer(runtime=ranks.runtime('ddp2', device='cuda:0', timeout='15 seconds'))"
    stuck = "lambda: (torch.cuda._sleep(10**11), torch.cuda.synchronize())"  # for about a minute
    done = on_two_ranks(f"{SHARING_BY_GLOO}toys.at_step({trainer}, 2, {stuck}).fit(toys.points(40))")
    assert done.returncode
    assert "has been stuck for more than 15 seconds" in done.stderr, done.stderr

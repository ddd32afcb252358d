"""Under `shard=True` with bf16, weights travel in bf16 and gradients in float32."""

import pytest
import tagging
import torch
import torch.nn.functional as F
import toys
from ranks import on_each_layout, on_layout, runtime
from tagging import sentences
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.pytorch_utils import Conv1D

import samerun as sr


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        for kind in ("allgather", "reduce_scatter"):
            if kind in str(operation).replace("all_gather", "allgather") and operation.namespace == "c10d":
                self.seen.add((kind, args[0].dtype))
        return operation(*args, **(kwargs or {}))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def test_weights_are_gathered_in_bf16_gradients_reduced_in_float32_and_the_run_is_that_of_one_process():
    def work(layout):
        model, streams = tagging.tagger(dtype=torch.float32), set()
        model.blocks[2].register_forward_hook(lambda block, inputs, output: streams.add(output.dtype))
        chosen = runtime(layout, mixed_precision="bf16", micro_batch_size=2)
        with Collectives() as collectives:
            tagging.trainer(chosen, layout, model, sgd, epochs=1).fit(sentences(22), sentences(5))
        return collectives.seen, streams

    results = on_each_layout(work, ["one", "fsdp2", "hybrid4", "tensor2-fsdp2"])
    for layout in ("fsdp2", "hybrid4", "tensor2-fsdp2"):
        assert results[layout][0] == (
            {("allgather", torch.bfloat16), ("reduce_scatter", torch.float32)},
            {torch.float32},
        )
        assert toys.curve(layout, "train/loss") == pytest.approx(toys.curve("one", "train/loss"), rel=0.01)
        torch.testing.assert_close(toys.weights(layout), toys.weights("one"), rtol=0, atol=2e-3)  # float32 too


def test_a_run_with_batch_norm_and_a_layer_outside_autocast_resumes_bit_identical():
    def step(model, batch):
        hidden = model[:-1](batch[0])
        with torch.autocast("cpu", enabled=False):
            return F.cross_entropy(model[-1](hidden.float()), batch[1])

    def work():
        def make(run):
            return toys.trainer(run, step_fn=step, runtime=runtime("fsdp2", mixed_precision="bf16"))

        make("whole").fit(toys.Noisy(40))
        toys.paused_at(make("cut"), 7).fit(toys.Noisy(40))
        (trainer := make("cut")).fit(toys.Noisy(40))
        return trainer.model(torch.ones(2, 4)).dtype  # as a handler may call it

    assert on_layout("fsdp2", work) == [torch.float32] * 2
    toys.assert_same_run("cut", "whole")


def test_a_later_trainer_in_full_precision_gets_the_weights_unrounded():
    def work():
        model, x = toys.plain_net(), toys.points(8)[0]
        expected = model(x).detach()
        rounded, exact = (
            toys.trainer(None, model, loss_fn=nn.MSELoss(), runtime=runtime("fsdp2", mixed_precision=each)).predict(x)
            for each in ("bf16", None)
        )
        torch.testing.assert_close(exact, expected)
        return rounded.dtype

    assert on_layout("fsdp2", work) == [torch.bfloat16] * 2


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return x.float() @ self.weight


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.blocks = nn.ModuleList([Router(), nn.GRU(4, 4, batch_first=True), attention, Conv1D(3, 4)])

    def forward(self, x):
        router, recurrent, attention, head = self.blocks
        return head(attention(recurrent(router(x)[:, None])[0].float()))[:, 0]


def test_layers_that_need_float32_weights_get_them_and_so_does_a_call_outside_the_trainer():
    def work(layout):
        sr.seed(0)
        model, seen = Unusual(), set()
        model.blocks[2].linear1.register_forward_hook(lambda layer, *_: seen.add(layer.weight.dtype))
        trainer = toys.trainer(layout, model, sgd(model), runtime=runtime(layout, mixed_precision="bf16"), epochs=1)
        trainer.fit(toys.points(16), toys.points(8))
        in_training, outside = set(seen), model(toys.points(8)[0]).detach()
        whole = Unusual()
        whole.load_state_dict(toys.weights(layout))
        torch.testing.assert_close(outside, whole(toys.points(8)[0]))
        return in_training

    assert on_each_layout(work, ["one", "fsdp2"]) == {"one": ({torch.float32},), "fsdp2": ({torch.bfloat16},) * 2}
    assert toys.curve("fsdp2", "valid/loss") == pytest.approx(toys.curve("one", "valid/loss"), rel=0.01)

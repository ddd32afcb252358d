from pathlib import Path

import awkward
import pytest
import tagging
import talkers
import torch
import torch.nn.functional as F
import toys
from gpus import on_two_ranks, python, waits_between

import samerun as sr
from samerun.recipes.dialogue import step
from samerun.recipes.dialogue.config import Model
from samerun.recipes.language import routes
from samerun.recipes.language.packing import Example, Packer

ACCELERATORS = [
    pytest.param(name, marks=[pytest.mark.gpu, pytest.mark.skipif(not present, reason=f"there is no {name} device")])
    for name, present in [("cuda", torch.cuda.device_count()), ("mps", torch.backends.mps.is_available())]
]


def on_cuda(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.device_count(), reason="there is no cuda device")(test))


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_a_deterministic_run_resumes_bit_identical_on_each_device(device, precision):
    def make(run_dir):
        runtime = sr.Runtime(device=device, mixed_precision=precision, deterministic=True, micro_batch_size=4)
        options = {"metrics": {"accuracy": sr.metrics.Accuracy()}, "handlers": [sr.handlers.Ema(0.5)]}
        trainer = toys.trainer(run_dir, runtime=runtime, max_grad_norm=1.0, **options)
        sr.metrics.ConfusionMatrix().attach(trainer, "confusion")
        return trainer

    data = torch.utils.data.DataLoader(toys.Noisy(40), shuffle=True)
    make("whole").fit(data, data)
    toys.paused_at(make("cut"), 7).fit(data, data)
    make("cut").fit(data, data)
    toys.assert_same_run("whole", "cut")
    assert toys.record("cut")["seconds"].keys() >= {"forward", "backward", "optimizer", "ema"}
    assert make(None).predict(data).device.type == "cpu"
    assert not torch.are_deterministic_algorithms_enabled()


@on_cuda
def test_auto_comes_down_from_a_real_out_of_memory_error():
    def fit(micro):
        def step(model, batch):
            sizes.append(len(batch[0]))
            torch.empty(len(batch[0]), 100 << 20, dtype=torch.uint8, device="cuda")  # 100 MB for each sample
            return F.cross_entropy(model(batch[0]), batch[1])

        sizes, runtime = [], sr.Runtime(device="cuda", deterministic=True, micro_batch_size=micro)
        toys.trainer(str(micro), toys.plain_net(), step_fn=step, runtime=runtime).fit(toys.points(40))
        return sizes

    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((380 << 20) / torch.cuda.get_device_properties(0).total_memory)
    try:
        assert fit("auto") == [8, 4, *fit(2)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    toys.assert_same_run("auto", "2")


@on_cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned_and_an_update_waits_for_the_gpu_once(workers):
    def step(model, batch):
        logits = model(batch[0])
        sr.log("spread", logits.std())
        return F.cross_entropy(logits, batch[1])

    def count(batch):
        assert batch[0].is_pinned()

    runtime = sr.Runtime(device="cuda", micro_batch_size=4)
    trainer = toys.trainer(step_fn=step, count_fn=count, runtime=runtime, max_grad_norm=0.01, steps=9)
    with waits_between(trainer, 3, 9) as waits:
        trainer.fit(torch.utils.data.DataLoader(toys.Noisy(80), num_workers=workers, pin_memory=True))
    assert len(waits) == 6, waits


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("bf16", 0.03)])
@pytest.mark.parametrize("device", ["cpu", ACCELERATORS[0]])
def test_packed_attention_gives_what_each_sequence_gives_alone_on_the_cpu(device, precision, tolerance, kind):
    examples = [Example(list(range(2, 2 + n)), [False] * 3 + [True] * (n - 3), [[7, 8, 9]]) for n in (70, 5, 33)]

    def loss_and_norm(device, precision, route):
        model = talkers.model(kind)
        step.add_choice_head(model, Path())
        packer = routes.packer_for(model, 128) if route == "blocks" else Packer(route)
        assert packer.route == route
        runtime = sr.Runtime(device=device, mixed_precision=precision)
        options = {"step_fn": step.Step(route, Model()), "count_fn": step.count, "runtime": runtime, "steps": 1}
        state = toys.trainer(None, model, **options).fit(torch.utils.data.DataLoader(examples, collate_fn=packer))
        return state.metrics["train/loss"], state.metrics["train/grad_norm"]

    expected = loss_and_norm("cpu", None, "plain")
    assert loss_and_norm(device, precision, "blocks") == pytest.approx(expected, rel=tolerance)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize("layout", ["sum2", "ddp2", "fsdp2", "tensor2"])
def test_two_gpus_give_the_run_of_a_plain_loop(layout):
    fit = (
        f"tagging.trainer(ranks.runtime({layout!r}, device='cuda'), 'run').fit(tagging.in_order(tagging.sentences(22)))"
    )
    done = on_two_ranks(f"import ranks, tagging\n{fit}\n")
    assert done.returncode == 0, done.stderr
    tagging.assert_close(toys.weights("run"), dict(tagging.by_hand(tagging.sentences(22))[0]))


def fit_bitwise(layout, precision, **options):
    runtime = f"awkward.runtime({layout!r}, device='cuda', mixed_precision={precision!r}, **{options})"
    trainer = f"awkward.trainer({runtime}, {'-'.join([layout, *options])!r}, step_fn=step, count_fn=None, metrics=None)"
    step = "step = lambda model, batch: model(batch[0]).float().square().mean()"
    return f"import awkward\n{step}\n{trainer}.fit(awkward.sentences(20), awkward.sentences(11, 1))\n"


@on_cuda
def test_a_bitwise_run_on_one_gpu_has_the_weights_of_an_ordinary_one():
    for done in (python(fit_bitwise("one", None)), python(fit_bitwise("one", None, bitwise=False, deterministic=True))):
        assert done.returncode == 0, done.stderr
    bitwise, ordinary = toys.weights("one"), toys.weights("one-bitwise-deterministic")
    torch.testing.assert_close(bitwise, ordinary)  # the running statistics round as on a CPU
    trained = [name for name in ordinary if "running" not in name]
    toys.assert_identical([bitwise[name] for name in trained], [ordinary[name] for name in trained])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize("precision", [None, "bf16"])
@pytest.mark.parametrize("layout", ["replicas2", "shards2"])
def test_two_gpus_give_the_bits_of_one(layout, precision):
    for done in (python(fit_bitwise("one", precision)), on_two_ranks(fit_bitwise(layout, precision))):
        assert done.returncode == 0, done.stderr
    awkward.assert_same_bits(layout, "one")

"""What `bitwise=True` refuses, what it holds fixed, and when it communicates."""

import functools

import awkward
import pytest
import torch
import torch.distributed as dist
import toys
from awkward import runtime, sentences
from ranks import Ranks, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import samerun as sr

TRAIN = sentences(20)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "needs a fixed micro_batch_size.*the number of processes"),
        ({"micro_batch_size": "auto"}, "needs a fixed micro_batch_size.*the free memory"),
        ({"micro_batch_size": 2, "tensor_parallel": 2}, "tensor_parallel=2, which splits the sums.*shard=True"),
        ({"micro_batch_size": 2, "deterministic": False}, "needs deterministic kernels"),
        ({"micro_batch_size": 2, "bitwise": "yes"}, "True or False"),
        ({"micro_batch_size": 2, "threads": 0}, "threads"),
    ],
)
def test_a_runtime_that_cannot_be_bitwise_is_refused(options, reason):
    with pytest.raises(sr.ConfigError, match=reason):
        sr.Runtime(**({"bitwise": True} | options))


def test_an_operation_without_a_deterministic_kernel_is_refused_by_name():
    subject = toys.stepping(lambda batch: torch.zeros(3).put_(torch.tensor([0]), torch.ones(1)), runtime=runtime("one"))
    with pytest.raises(sr.ConfigError, match=r"put_ has no deterministic kernel.*bitwise=True"):
        subject.fit(toys.points(8))
    assert not torch.are_deterministic_algorithms_enabled()


def test_another_micro_batch_on_resume_is_refused_until_it_is_accepted(caplog):
    toys.paused_at(awkward.trainer(runtime("one"), "run"), 2).fit(TRAIN, TRAIN)
    before = toys.contents("run")
    with pytest.raises(sr.ResumeError, match=r"step 2 with micro_batch_size=2.*given 3.*Put 2 back"):
        awkward.trainer(runtime("one", micro=3), "run").fit(TRAIN, TRAIN)
    assert toys.contents("run") == before
    assert awkward.trainer(runtime("one", micro=3), "run").fit(TRAIN, TRAIN, accept_changes=True).iteration == 6
    assert "micro_batch_size: was 2, is now 3. The run goes on, but its last bits may differ" in caplog.text


def test_bitwise_can_be_switched_on_in_an_epoch_without_losing_samples_of_the_training_metrics():
    def fit(run, pause_at=None, **options):
        subject = awkward.trainer(runtime("replicas2", **options), run)
        (toys.paused_at(subject, pause_at) if pause_at else subject).fit(TRAIN, TRAIN)

    outcomes = Ranks(
        2, lambda: [fit("whole"), fit("cut", 2, bitwise=False), fit("cut", 4), fit("cut", bitwise=False)]
    ).wait()
    assert "bitwise: was False, is now True. The run goes on, but its last bits may differ" in outcomes[0].err
    for name in ("train/spread", "train/accuracy"):
        assert len(toys.curve("cut", name)) == 2
        assert toys.curve("cut", name) == pytest.approx(toys.curve("whole", name), rel=1e-3)


def test_the_threads_are_fixed_whatever_torch_has_and_a_resume_keeps_them():
    def fit(run, torch_has, pause_at=None, **options):
        torch.set_num_threads(torch_has)
        subject, seen = awkward.trainer(runtime("one", **options), run), set()
        subject.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: seen.add(torch.get_num_threads()))
        (toys.paused_at(subject, pause_at) if pause_at else subject).fit(TRAIN, TRAIN)
        assert torch.get_num_threads() == torch_has
        return seen

    def fit_all():
        assert (fit("one", 1), fit("two", 2)) == ({1}, {1})
        assert fit("chosen", 1, pause_at=2, threads=2) == {2}
        with pytest.raises(sr.ResumeError, match=r"threads=2.*given 1"):
            fit("chosen", 1, threads=1)
        assert fit("chosen", 1) == {2}

    (outcome,) = Ranks(1, fit_all).wait()
    assert outcome.code == 0, outcome.err
    assert outcome.err.count("torch has had 2 threads until now") == 1
    awkward.assert_same_bits("one", "two")


class Centring(nn.Module):
    """Only some micro-batches move its centre."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("constant", torch.tensor([torch.nan]))

    def forward(self, x):
        if x[0, 0] == toys.points(8)[0][2, 0]:
            self.centre.data.lerp_(x.mean(0), 0.1)
        return x - self.centre


def fit_toy(layout, first=nn.Identity, **options):
    net = nn.Sequential(first(), *toys.plain_net())
    loader = torch.utils.data.DataLoader(list(zip(*toys.points(8), strict=True)), 8)
    toys.trainer(model=net, runtime=runtime(layout, micro=options.pop("micro", 2)), **options).fit(loader)


@pytest.mark.parametrize("layout", ["one", "replicas2"])
def test_a_buffer_that_the_step_changes_is_refused_unless_the_batch_is_whole(layout):
    def fit():
        with pytest.raises(sr.ConfigError, match=r"The step changes model\.0\.centre, so each micro-batch depends"):
            fit_toy(layout, Centring)
        fit_toy(layout, Centring, micro=8)

    on_ranks(awkward.LAYOUTS[layout][0], fit)


def test_sync_batch_norm_and_a_metric_that_cannot_merge_are_refused_on_one_process_too():
    class Lonely(sr.metrics.Metric):
        reset = update = compute = lambda *_: None

    with pytest.raises(sr.ConfigError, match=r"SyncBatchNorm \(0\) normalises over as many"):
        fit_toy("one", lambda: nn.SyncBatchNorm(4))
    with pytest.raises(sr.ConfigError, match="Lonely does not say how to join its state"):
        fit_toy("one", metrics={"lonely": Lonely()})


def with_a_collective(model, batch):
    dist.all_reduce(batch[0].mean(0))
    return model(batch[0]).sum()


def with_its_own_backward(model, batch):
    model(batch[0]).sum().backward()
    return model(batch[0]).sum()


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (with_a_collective, "The step calls all_reduce in " + __file__),
        (with_its_own_backward, "gets a gradient from a backward pass within the step"),
    ],
)
def test_a_step_that_depends_on_the_number_of_processes_is_refused(step, reason):
    outcomes = Ranks(2, lambda: fit_toy("replicas2", step_fn=step)).wait()
    assert [outcome.code for outcome in outcomes] == [1, 1]
    assert reason in outcomes[0].err + outcomes[1].err


def unfreezing(model, batch):
    model[1].bias.requires_grad_(not model[1].bias.requires_grad)
    return model(batch[0]).sum()


class Ghost(nn.BatchNorm1d):
    def forward(self, x):
        return torch.cat([nn.BatchNorm1d.forward(self, part) for part in x.chunk(2)])


def hooked():
    layer = nn.Linear(4, 4)
    layer.bias.register_post_accumulate_grad_hook(lambda _: None)
    return layer


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"step_fn": unfreezing, "micro": 8}, r"The step changes requires_grad of 1\.bias"),
        ({"first": lambda: Ghost(4), "micro": 4}, r"model\.0 updates its running statistics several times"),
        ({"first": hooked}, r"model\.0\.bias has a post-accumulate-grad hook"),
    ],
)
def test_other_effects_that_depend_on_a_process_s_own_micro_batches_are_refused(options, reason):
    with pytest.raises(sr.ConfigError, match=reason):
        fit_toy("one", **options)


class Restless(nn.Linear):
    """It counts its calls, masks its weight in place, and has a harmless cache that grows."""

    def __init__(self):
        super().__init__(4, 4)
        self.calls = 0
        self.register_buffer("zeros", torch.zeros(0), persistent=False)

    def forward(self, x):
        self.calls += 1
        self.weight.data.mul_(torch.ones(4, 4).tril())
        self.zeros = torch.zeros(max(len(x), len(self.zeros)))
        return super().forward(x) * self.calls


def test_a_step_that_counts_its_calls_or_writes_into_a_weight_gets_a_warning_and_on_shards_an_error():
    outcomes = Ranks(2, lambda: [fit_toy(layout, Restless) for layout in ("replicas2", "shards2")]).wait()
    assert outcomes[0].err.count("The step changes model.0.calls in each process") == 1
    assert outcomes[0].err.count("The step writes into model.0.weight, which an idle rank misses") == 1
    assert "writes into the weight of a sharded Restless" in outcomes[0].err + outcomes[1].err


class Stack(nn.Module):
    """Its head is in no block, and its last block is unused."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(nn.Linear(16, 16) for _ in range(9)), nn.Linear(16, 16)

    def forward(self, x, on_gradient, run=lambda block, x: block(x)):
        (x := self.blocks[0](x)).register_hook(on_gradient)
        for block in list(self.blocks)[1:-1]:
            x = run(block, x)
        return self.head(x).square().mean()


@pytest.mark.parametrize(("layout", "early"), [("replicas2", 9), ("shards2", 8)])
def test_the_gradients_leave_during_the_backward_pass_also_past_an_unused_layer(layout, early):
    def fit():
        sr.seed(0)
        net, sent, held, all_to_all = Stack(), [], [], dist.all_to_all_single
        dist.all_to_all_single = lambda *args, **kwargs: (sent.append(args[0].nbytes), all_to_all(*args, **kwargs))[1]

        def step(model, x):
            before = len(sent)
            return model(x, lambda _: held.append((len(sent) - before, [each.grad for each in net.parameters()])))

        toys.trainer(model=net, step_fn=step, steps=2, runtime=runtime(layout, bucket=1024)).fit(torch.randn(8, 16))
        return held, max(sent)

    for held, largest in on_ranks(2, fit):
        assert held[1:] == [(early, [None] * 20)] * 3  # when the pass reaches the first block, the others have left
        assert largest < 2 * 1024


def test_a_reentrant_checkpoint_beside_an_unused_layer_is_not_taken_for_unused():
    def fit(layout):
        sr.seed(0)
        run = functools.partial(checkpoint, use_reentrant=True)
        options = {"step_fn": lambda model, x: model(x, lambda _: None, run), "steps": 2, "runtime": runtime(layout)}
        return toys.trainer(model=Stack(), **options).fit(torch.randn(8, 16)).fingerprint

    assert on_ranks(2, lambda: fit("replicas2")) == [fit("one")] * 2

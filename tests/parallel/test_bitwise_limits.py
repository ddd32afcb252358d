"""What `bitwise=True` refuses, what it holds fixed, and when it communicates."""

import awkward
import pytest
import torch
import torch.distributed as dist
import toys
from awkward import runtime, sentences
from ranks import Ranks, on_ranks
from torch import nn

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
    assert "this bitwise run has 1 in each process, and not torch's 2" in outcome.err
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


def test_an_attribute_that_counts_a_rank_s_micro_batches_gets_a_warning():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (1 + self.calls / 100)

    outcomes = Ranks(2, lambda: fit_toy("replicas2", Counting, micro=3, run_dir="run")).wait()
    assert outcomes[0].err.count("model.0.calls differs between the ranks") == 1


@pytest.mark.parametrize("layout", ["replicas2", "shards2"])
def test_the_gradients_leave_during_the_backward_pass_also_past_an_unused_layer(layout):
    def fit():
        sr.seed(0)
        net = nn.Sequential(*(nn.Linear(16, 16) for _ in range(9)))
        sent, held, all_to_all = [], [], dist.all_to_all_single
        dist.all_to_all_single = lambda *args, **kwargs: (sent.append(args[0].nbytes), all_to_all(*args, **kwargs))[1]

        def step(model, x):
            x = model[0](x)
            before = len(sent)
            x.register_hook(
                lambda _: held.append((len(sent) - before, sum(p.grad is not None for p in net.parameters())))
            )
            for layer in list(model)[1:-1]:
                x = layer(x)
            return x.square().mean()

        toys.trainer(model=net, step_fn=step, steps=2, runtime=runtime(layout, bucket=1024)).fit(torch.randn(8, 16))
        return held, max(sent)

    for held, largest in on_ranks(2, fit):
        assert held[1:] == [(8, 0)] * 3  # when the pass reaches the first of nine layers, all others have left
        assert largest < 2 * 1024

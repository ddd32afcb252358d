"""Every layout gives the run that one process gives."""

import functools
import os
from pathlib import Path
from unittest import mock

import pytest
import tagging
import torch
import toys
from ranks import LAYOUTS, on_each_layout, runtime
from tagging import assert_close, in_order, sentences
from torch.nn.parallel import DistributedDataParallel

import samerun as sr

MANY = [layout for layout in LAYOUTS if layout != "one"]
# One of each kind. The others differ from these in size, or combine them.
KINDS = ["one", "sum2", "ddp3", "fsdp2", "tensor2", "tensor2-fsdp2"]


def plain(layout, run):
    tagging.trainer(runtime(layout), run, tagging.tagger(seed=sr.rank())).fit(in_order(sentences(22)))


def with_dropout(layout, run):
    tagging.trainer(runtime(layout, micro_batch_size=2), run, tagging.tagger(0.3)).fit(sentences(22), sentences(9, 1))


def with_everything(layout, run):
    handlers = [
        sr.handlers.Ema(0.8),
        sr.handlers.Freeze("blocks.2", until=3),
        sr.handlers.Freeze("embed", at=5),
        sr.handlers.ReduceOnPlateau(patience=0, threshold=0.2, factor=0.5),
        sr.handlers.EarlyStopping(patience=3, min_delta=10),
        sr.handlers.SkipNonFinite(),
        sr.handlers.LogSamples(lambda model, batch: [str(row) for row in model(batch[0]).argmax(2).tolist()], count=2),
        sr.handlers.TimeLimit("1 hour"),
    ]
    trainer = tagging.trainer(
        runtime(layout, micro_batch_size=3, recompute=True),
        run,
        optimizer=functools.partial(tagging.adamw, foreach=True),
        epochs=4,
        schedule=sr.Schedule("cosine", warmup=2),
        metrics={"accuracy": sr.metrics.Accuracy(), "f1": sr.metrics.F1(average="micro")},
        checkpoints=sr.Checkpoints(every=3, best="loss"),
        evaluate_every=3,
        handlers=handlers,
    )
    sr.metrics.Accuracy().attach(trainer, "accuracy")
    sr.metrics.RunningAverage(sr.metrics.Accuracy()).attach(trainer, "lately")
    trainer.fit(sentences(22), sentences(9, 1))


def from_meta(layout, run):
    with torch.device("meta"):
        model = tagging.tagger()
    tagging.trainer(runtime(layout), run, model, functools.partial(tagging.adamw, fused=True)).fit(sentences(22))


class Stream:
    def __iter__(self):
        return zip(*sentences(23), strict=True)


def from_a_stream(layout, run):
    tagging.trainer(runtime(layout), run, metrics={"accuracy": sr.metrics.Accuracy()}).fit(Stream(), Stream())


EVERYWHERE, BY_KIND = [plain, with_everything], [with_dropout, from_meta, from_a_stream]


def train_all(folder, scenarios_of, layouts):
    """From one launch for each number of processes. A run that has called torch's DDP gets a file that says so."""
    forward = DistributedDataParallel.forward

    def work(layout):
        os.chdir(folder)
        for scenario in scenarios_of(layout):
            with mock.patch.object(DistributedDataParallel, "forward", autospec=True, side_effect=forward) as spy:
                scenario(layout, run := f"{scenario.__name__}/{layout}")
            if spy.called:
                Path(run, f"ddp-on-{sr.rank()}").touch()

    on_each_layout(work, layouts)
    return folder


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return train_all(tmp_path_factory.mktemp("layouts"), lambda each: EVERYWHERE + BY_KIND * (each in KINDS), LAYOUTS)


def assert_same_to_rounding(run, reference):
    assert_close(toys.weights(run), toys.weights(reference))
    for line, expected in zip(toys.history(run), toys.history(reference), strict=True):
        assert line == {
            name: pytest.approx(value, abs=1e-10, rel=0) if isinstance(value, float) else value
            for name, value in expected.items()
        }


@pytest.mark.xdist_group("layouts")
class TestEveryLayout:
    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_weights_losses_and_norms_are_those_of_a_plain_loop_from_rank_zeros_weights(self, runs, layout):
        weights, losses, norms = tagging.by_hand(sentences(22))
        assert max(norms) > 0.5  # so it was clipped
        assert_close(toys.weights(runs / "plain" / layout), dict(weights))
        assert_close(toys.curve(runs / "plain" / layout, "train/loss"), losses)
        assert_close(toys.curve(runs / "plain" / layout, "train/grad_norm"), norms)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_every_rank_of_the_ddp_layouts_and_no_other_goes_through_torchs_ddp(self, runs, layout):
        expected = {"ddp2": 2, "ddp3": 3}.get(layout, 0)
        assert {len(list(run.glob("ddp-on-*"))) for run in runs.glob(f"*/{layout}")} == {expected}

    @pytest.mark.parametrize(
        ("scenario", "layout"),
        [("with_everything", layout) for layout in MANY]
        + [(scenario.__name__, layout) for scenario in BY_KIND for layout in KINDS[1:]],
    )
    def test_weights_and_history_are_those_of_one_process(self, runs, scenario, layout):
        assert_same_to_rounding(runs / scenario / layout, runs / scenario / "one")

    @pytest.mark.parametrize("layout", MANY)
    def test_the_handlers_decide_alike_and_the_best_average_is_exported(self, runs, layout):
        run, reference = runs / "with_everything" / layout, runs / "with_everything" / "one"
        assert toys.record(run)["step"] == toys.record(reference)["step"] < 16
        assert toys.curve(run, "samples/1")
        assert_close(toys.weights(run, "best"), toys.weights(reference, "best"))

    @pytest.mark.parametrize("layout", MANY)
    def test_every_rank_writes_a_part_of_the_checkpoint_and_nothing_is_there_twice(self, runs, layout):
        def elements(layout):
            files = sorted(toys.checkpoint(runs / "plain" / layout, 8).glob("tensors-*"))
            return [sum(tensor.numel() for tensor in toys.load_file(file).values()) for file in files]

        assert len(elements(layout)) == LAYOUTS[layout][0]
        assert min(elements(layout)) > 0
        assert sum(elements(layout)) == sum(elements("one"))


@pytest.mark.long
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout not in KINDS])
def test_the_other_sizes_and_combinations_give_the_run_of_one_process_too(layout, tmp_path):
    train_all(tmp_path, lambda _: BY_KIND, ["one", layout])
    for runs in (tmp_path / scenario.__name__ for scenario in BY_KIND):
        assert_same_to_rounding(runs / layout, runs / "one")


def test_a_torch_scheduler_steps_once_an_update_on_any_ranks_and_any_split():
    def rates(layout):
        found = []
        for parts in (1, 4):
            model = toys.plain_net()
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            chosen = runtime(layout, micro_batch_size=8 // (parts * LAYOUTS[layout][0]))
            trainer = toys.trainer(None, model, optimizer, steps=20, schedule=schedule, runtime=chosen)
            trainer.add_event_handler(
                sr.Events.ITERATION_COMPLETED, lambda e: found.append(e.optimizer.param_groups[0]["lr"])
            )
            trainer.fit(toys.points(800))
        return found

    for by_rank in on_each_layout(rates, ["one", "ddp2"]).values():
        assert list(by_rank) == [pytest.approx([0.1 * 0.9**step for step in range(20)] * 2)] * len(by_rank)

"""Killing a run on many processes, and going on with the same layout or another."""

import json
import os
from pathlib import Path

import pytest
import tagging
import torch
import torch.distributed.checkpoint as dcp
import toys
from processes import KILLED, kill_self
from ranks import LAYOUTS, Ranks, on_each_layout, on_layout, on_ranks, runtime
from tagging import assert_close, sentences

import samerun as sr
from samerun.checkpoint import pieces


def kill_during(layout, step, make, *data, rank=None):
    """SIGKILL one rank, or all, once the checkpoint that was being written is on disk."""

    def die():
        toys.wait_for_the_disk()
        if rank in (None, sr.rank()):
            kill_self()

    outcomes = Ranks(LAYOUTS[layout][0], lambda: toys.at_step(make(layout), step, die).fit(*data)).wait()
    assert outcomes[rank or 0].code == KILLED, outcomes[0].err
    assert all(outcome.code for outcome in outcomes)


def test_one_run_passes_through_every_layout_with_a_kill_between_each():
    def make(layout, run="moving"):
        trainer = tagging.trainer(
            runtime(layout, micro_batch_size=2),
            run,
            tagging.tagger(dropout=0.2),
            epochs=5,
            schedule=sr.Schedule("cosine", warmup=3),
            handlers=[sr.handlers.Ema(0.7)],
            checkpoints=sr.Checkpoints(every=3, best="loss"),
        )
        sr.metrics.Accuracy().attach(trainer, "accuracy")
        sr.metrics.EpochMetric(
            lambda y_pred, y: float((y_pred * torch.arange(len(y))).sum()),  # so it depends on the order
            lambda output: (output["y_pred"][:, 0, 0], output["y"][:, 0]),
        ).attach(trainer, "ordered")
        return trainer

    data = sentences(22), sentences(9, 1)
    make("one", "whole").fit(*data)
    for layout, step in [("one", 4), ("ddp3", 7), ("fsdp2", 10), ("tensor2", 13), ("tensor2-fsdp2", 16), ("sum2", 19)]:
        kill_during(layout, step, make, *data)
    make("one").fit(*data)
    starts = toys.record("moving")["starts"]
    assert [start["layout"]["processes"] for start in starts] == [1, 3, 2, 2, 4, 2, 1]
    assert [start["step"] for start in starts] == [0, 3, 6, 9, 12, 15, 18]
    for which in ("model", "best"):
        assert_close(toys.weights("moving", which), toys.weights("whole", which))
    assert_close(toys.history("moving"), toys.history("whole"))


@pytest.mark.parametrize(
    "layout", ["sum2", "ddp3", "fsdp3", *(pytest.param(each, marks=pytest.mark.long) for each in ("ddp2", "sum3"))]
)
def test_kill_and_resume_is_bit_identical_on_many_ranks_with_batch_norm(layout):
    def make(layout, run="cut"):
        options = {"metrics": {"accuracy": sr.metrics.Accuracy()}, "handlers": [sr.handlers.Ema(0.5)], "batch_size": 15}
        saving = sr.Checkpoints(every=2, best="accuracy")
        trainer = toys.trainer(run, runtime=runtime(layout), checkpoints=saving, max_grad_norm=1.0, **options)
        sr.metrics.Loss(torch.nn.CrossEntropyLoss()).attach(trainer, "again")
        return trainer

    data = torch.utils.data.DataLoader(toys.Noisy(51), shuffle=True, num_workers=1), toys.Noisy(10, 1)
    on_layout(layout, lambda: make(layout, "whole").fit(*data).status)
    kill_during(layout, 3, make, *data, rank=LAYOUTS[layout][0] - 1)
    kill_during(layout, 8, make, *data, rank=0)
    assert on_layout(layout, lambda: make(layout).fit(*data).status) == ["finished"] * LAYOUTS[layout][0]
    toys.assert_same_run("whole", "cut")
    assert [start["step"] for start in toys.record("cut")["starts"]] == [0, 2, 6]


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(37))


@pytest.mark.parametrize("counts", [(4, 2), (2, 4)])
@pytest.mark.parametrize("data", [list(range(37)), Numbers()], ids=["shuffled", "stream"])
def test_a_resume_in_a_later_epoch_on_other_ranks_sees_each_remaining_sample_once(data, counts):
    def samples_by_step(run, pause_at=None):
        seen = {}
        trainer = toys.stepping(
            lambda batch: seen.setdefault(trainer.state.iteration, []).extend(batch.tolist()), run_dir=run, epochs=2
        )
        (toys.paused_at(trainer, pause_at) if pause_at else trainer).fit(data)
        return seen

    shares = on_ranks(counts[0], lambda: samples_by_step("run", 7)) + on_ranks(
        counts[1], lambda: samples_by_step("run")
    )
    expected = samples_by_step(None)
    assert {step: [each for share in shares for each in share.get(step, [])] for step in range(1, 11)} == expected
    assert sorted(each for step in range(6, 11) for each in expected[step]) == list(range(37))


@pytest.mark.parametrize("how", ["full disk", "kill"])
def test_a_write_that_fails_on_one_rank_costs_only_that_checkpoint(how):
    def make(run):
        return tagging.trainer(runtime("fsdp2"), run, checkpoints=sr.Checkpoints(every=3))

    def fail_on_rank_one():
        write = pieces.write

        def failing(tensors, path):
            if sr.rank() == 1 and "step-00000006" in str(path):
                kill_self() if how == "kill" else Path("/dev/full").write_bytes(b"no room")
            write(tensors, path)

        pieces.write = failing
        with pytest.raises(sr.StorageError, match="disk is full"):
            make("cut").fit(sentences(22))

    if not os.path.exists("/dev/full"):  # noqa: PTH110
        pytest.skip("this system has no device that is always full")
    outcomes = Ranks(2, fail_on_rank_one).wait()
    assert [outcome.code for outcome in outcomes] == ([1, KILLED] if how == "kill" else [0, 0]), outcomes[0].err
    assert (toys.saved_steps("cut"), toys.record("cut")["status"]) == ([3], "failed")
    on_ranks(2, lambda: [make(run).fit(sentences(22)).status for run in ("whole", "cut")])
    toys.assert_same_run("whole", "cut")


def test_a_damaged_file_of_any_rank_sends_the_run_back_to_the_checkpoint_before():
    def fit(layout, epochs):
        return (
            tagging.trainer(runtime(layout), "run", checkpoints=sr.Checkpoints(every=3), epochs=epochs)
            .fit(sentences(22))
            .status
        )

    on_layout("fsdp3", lambda: fit("fsdp3", 1))
    (toys.checkpoint("run", 4) / "tensors-00002.safetensors").unlink()
    on_layout("ddp2", lambda: fit("ddp2", 2))
    assert [start["step"] for start in toys.record("run")["starts"]] == [0, 3]
    assert "tensors-00002.safetensors is missing" in Path("run/train.log").read_text()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torchs_own_checkpointer_reads_the_shards():
    on_layout("tensor2-fsdp2", lambda: tagging.trainer(runtime("tensor2-fsdp2"), "run").fit(sentences(22)).status)
    expected = {f"model/{name}": tensor for name, tensor in toys.weights("run").items() if name != "head.weight"}
    loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(str(toys.checkpoint("run", 8))))
    toys.assert_identical(loaded, expected)


def test_a_run_on_many_processes_can_go_back_or_start_from_weights():
    data = sentences(22)
    tagging.trainer(runtime("one"), "first", checkpoints=sr.Checkpoints(every=3)).fit(data)
    tagging.trainer(runtime("one"), "tuned").fit(data, init_from="first")

    def work(layout):
        tagging.trainer(runtime(layout), f"{layout}/back").fit(data, resume_from=toys.checkpoint("first", 3))
        with torch.device("meta"):
            model = tagging.tagger()
        tagging.trainer(runtime(layout), f"{layout}/tuned", model).fit(data, init_from="first")

    for layout in on_each_layout(work, ["fsdp2", "tensor2"]):
        assert_close(toys.weights(f"{layout}/back"), toys.weights("first"))
        assert_close(toys.weights(f"{layout}/tuned"), toys.weights("tuned"))
        assert json.loads(Path(layout, "back/run.json").read_text())["starts"][0]["step"] == 3

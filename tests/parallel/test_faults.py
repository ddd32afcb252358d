"""What happens on one rank is agreed on by all, or ends all."""

import itertools
import logging
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import tagging
import torch
import toys
from processes import KILLED, kill_self, wait_until
from ranks import LAYOUTS, Ranks, on_each_layout, on_ranks, runtime
from tagging import in_order, sentences

import samerun as sr
from samerun.parallel.devices import refuse_shared_gpus
from samerun.parallel.watchdog import Watchdog
from samerun.parallel.world import join


def on_rank(rank, trainer, step, action, event=sr.Events.ITERATION_COMPLETED):
    return toys.at_step(trainer, step, action, event) if sr.rank() == rank else trainer


def impatient_from(step, trainer):
    """A timeout of one second, but only once the slow start of the run is over."""

    def shorten():
        assert join().watchdog.timeout == 60
        join().watchdog.timeout = 1

    return toys.at_step(trainer, step, shorten, sr.Events.ITERATION_STARTED)


def collectives_in(work):
    before = sum(join().collectives_begun().values())
    work()
    return sum(join().collectives_begun().values()) - before


@pytest.mark.parametrize("step", [2, 3, 4], ids=["in an epoch", "at a save", "at an epoch's end"])
@pytest.mark.parametrize(("wish", "status"), [("terminate", "finished"), ("interrupt", "paused")])
def test_a_stop_that_one_rank_asks_for_takes_effect_on_all_at_that_very_step(wish, status, step):
    def work(layout):
        trainer = tagging.trainer(runtime(layout), layout, checkpoints=sr.Checkpoints(every=3, keep=1))
        state = on_rank(1, trainer, step, getattr(trainer, wish)).fit(sentences(22))
        return state.status, state.iteration, state.epoch

    for layout, ends in on_each_layout(work, ["sum2", "ddp2", "fsdp2", "tensor2"]).items():
        assert ends == ((status, step, 1),) * 2
        assert (toys.saved_steps(layout), toys.record(layout)["status"]) == ([step], status)


@pytest.mark.parametrize(("number", "layout"), [(signal.SIGTERM, "ddp3"), (signal.SIGUSR1, "sum3")])
def test_a_signal_to_one_rank_pauses_all_and_the_run_goes_on_to_the_same_bits(number, layout):
    def make(run):
        return tagging.trainer(runtime(layout), run)

    outcomes = Ranks(
        3, lambda: on_rank(2, make("cut"), 2, lambda: os.kill(os.getpid(), number)).fit(sentences(22))
    ).wait()
    assert [outcome.code for outcome in outcomes] == [128 + number] * 3
    assert toys.saved_steps("cut") == [2]
    on_ranks(3, lambda: [make(run).fit(sentences(22)).status for run in ("whole", "cut")])
    toys.assert_same_run("whole", "cut")


def test_only_the_clock_of_one_rank_need_say_that_a_save_is_due_or_time_is_up():
    def work():
        limit = [sr.handlers.TimeLimit(1e-6)] * sr.rank()
        timed = tagging.trainer(runtime("ddp2"), "timed", handlers=limit).fit(sentences(22))
        tagging.trainer(runtime("ddp2"), "saving", checkpoints=sr.Checkpoints(every="0.001 seconds", keep=9)).fit(
            sentences(22)
        )
        return timed.status, timed.iteration

    assert on_ranks(2, work) == [("paused", 1)] * 2
    assert len(toys.saved_steps("saving")) > 2


def test_an_update_takes_two_small_exchanges_and_one_of_gradients_however_it_is_split():
    def per_update(layout, micro):
        def fit(steps):
            trainer = toys.trainer(None, toys.plain_net(), runtime=runtime(layout, micro_batch_size=micro), steps=steps)
            trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: None)
            return collectives_in(lambda: trainer.fit(toys.points(400)))

        fit(2)
        return (fit(7) - fit(2)) / 5

    # The counts, the gradients and the losses. torch's DDP also asks which parameters were used.
    expected = {"sum2": 3, "ddp2": 4, "sum3": 3, "ddp3": 4}
    found = on_each_layout(lambda layout: {per_update(layout, 4), per_update(layout, 1)}, expected)
    assert found == {layout: ({count},) * LAYOUTS[layout][0] for layout, count in expected.items()}


@pytest.mark.parametrize("layout", ["sum2", "ddp2", "fsdp2"])
def test_a_nan_on_one_rank_stops_all_at_that_update_with_the_state_before_it_saved(layout):
    x, y = toys.points(40)
    x[21] = torch.nan

    def work():
        with pytest.raises(sr.NonFiniteError) as caught:
            toys.trainer("run", runtime=runtime(layout)).fit(in_order((x, y)))
        skipping = toys.trainer("run", runtime=runtime(layout), handlers=[sr.handlers.SkipNonFinite()])
        saved = toys.saved_steps("run")
        return caught.value.step, caught.value.samples, saved, skipping.fit(in_order((x, y))).metrics["train/skipped"]

    assert on_ranks(2, work) == [(3, [20, 21, 22, 23], [2], 3)] * 2
    assert all(tensor.isfinite().all() for tensor in toys.weights("run").values())


def test_an_overflow_on_one_rank_skips_the_update_on_all():
    def work(layout):
        model = tagging.tagger(dtype=torch.float32)
        options = {"handlers": [sr.handlers.Ema(0.5)], "steps": 3, "epochs": None}

        def step(model, batch):
            output = tagging.step(model, batch)
            if trainer.state.iteration == 2 and sr.rank() == (layout != "one"):
                output["loss"]["size"].register_hook(lambda gradient: gradient * torch.inf)
            return {"loss": {name: term.float() / 1000 for name, term in output["loss"].items()}}

        trainer = tagging.trainer(runtime(layout, mixed_precision="fp16"), layout, model, step_fn=step, **options)
        outputs = []
        trainer.add_event_handler(
            sr.Events.ITERATION_COMPLETED, lambda: outputs.append(trainer.predict(sentences(3)[0]))
        )
        trainer.fit(sentences(22))
        return [torch.equal(*pair) for pair in itertools.pairwise(outputs)]

    for layout, unchanged in on_each_layout(work, ["one", "sum2", "ddp2", "fsdp2", "tensor2", "tensor2-fsdp2"]).items():
        assert set(map(tuple, unchanged)) == {(True, False)}
        assert toys.curve(layout, "train/skipped") == [1]
        assert toys.curve(layout, "train/grad_norm")[0] == pytest.approx(
            toys.curve("one", "train/grad_norm")[0], rel=0.01
        )


@pytest.mark.parametrize(
    ("layout", "lingers"), [("sum3", False), ("ddp3", False), ("fsdp3", False), ("ddp3", True), ("fsdp3", True)]
)
def test_an_exception_on_one_rank_ends_all_and_only_its_traceback_is_shown(layout, lingers):
    def work():
        def step(model, batch):
            if sr.rank() == 1 and trainer.state.iteration == 5:
                raise KeyError("the fault of rank one")
            return tagging.step(model, batch)

        trainer = tagging.trainer(runtime(layout, timeout="1 hour"), "run", step_fn=step)
        try:
            trainer.fit(sentences(22))
        finally:
            while lingers and sr.rank() == 1 and not Path("the others are gone").exists():
                time.sleep(0.05)

    ranks = Ranks(3, work)
    others = [ranks.children[rank].wait() for rank in (0, 2)]
    Path("the others are gone").touch()
    failed = ranks.children[1].wait()
    assert [outcome.code for outcome in (failed, *others)] == [1, 1, 1]
    assert "raise KeyError" in failed.err
    assert not any("Traceback" in outcome.err for outcome in others)
    assert "Rank 1 failed with KeyError: 'the fault of rank one'" in others[0].err
    assert "Rank 1 failed with KeyError" in toys.record("run")["error"]
    assert any(
        "[rank 1]" in line and "raise KeyError" in line for line in Path("run/train.log").read_text().splitlines()
    )


@pytest.mark.parametrize("layout", ["sum2", "ddp2"])
def test_a_killed_rank_ends_the_others_with_a_message(layout):
    outcomes = Ranks(
        2, lambda: on_rank(1, tagging.trainer(runtime(layout), "run"), 2, kill_self).fit(sentences(22))
    ).wait()
    assert [outcome.code for outcome in outcomes] == [1, KILLED]
    assert "lost contact with another" in outcomes[0].err
    assert "Traceback" not in outcomes[0].err


@pytest.mark.parametrize(("layout", "how"), [("ddp3", "asleep"), ("fsdp3", "asleep"), ("sum3", "stopped")])
def test_a_hang_ends_in_a_timeout_that_names_the_late_rank_and_shows_the_stacks(layout, how):
    def wait_for_ever():
        os.kill(os.getpid(), signal.SIGSTOP) if how == "stopped" else time.sleep(1000)

    def work():
        def step(model, batch):
            if sr.rank() == 2 and trainer.state.iteration == 2:
                wait_for_ever()
            return tagging.step(model, batch)

        trainer = impatient_from(2, tagging.trainer(runtime(layout), "run", step_fn=step))
        trainer.fit(sentences(22))

    ranks = Ranks(3, work)
    waiting = [child.wait() for child in ranks.children[:2]]
    if how == "stopped":
        os.kill(ranks.children[2].pid, signal.SIGKILL)
    late, log = ranks.children[2].wait(), Path("run/train.log").read_text()
    assert [outcome.code for outcome in waiting] == [1, 1]
    assert "".join(each.err for each in waiting).count("Rank 2 has kept the others waiting for more than 1 second") == 1
    assert "Rank 0 waits at" in log
    assert "Rank 1 waits at" in log
    assert "Rank 2 has kept" in toys.record("run")["error"]
    assert how == "stopped" or (late.code == 1 and "in wait_for_ever" in late.err and "in wait_for_ever" in log)


@pytest.mark.parametrize(("layout", "count"), [("tensor2", 2), ("tensor2-fsdp2", 4)])
def test_a_late_rank_is_told_apart_from_its_tensor_parallel_neighbour(layout, count):
    def work():
        def hang(*_):
            if sr.rank() == 1 and trainer.state.iteration == 2:
                time.sleep(1000)

        trainer = impatient_from(2, tagging.trainer(runtime(layout)))
        trainer.model.blocks[2].down.register_forward_pre_hook(hang, prepend=True)
        trainer.fit(sentences(22))

    assert "Rank 1 has kept the others waiting" in "".join(outcome.err for outcome in Ranks(count, work).wait())


def test_a_collective_of_the_users_that_only_one_rank_enters_ends_in_a_timeout_too():
    def work():
        trainer = impatient_from(2, tagging.trainer(runtime("sum2")))
        on_rank(1, trainer, 2, torch.distributed.barrier).fit(sentences(22))

    outcomes = Ranks(2, work).wait()
    assert "waited in different collectives" in outcomes[0].err + outcomes[1].err
    assert "in barrier" in outcomes[1].err


def test_long_work_that_all_ranks_do_is_no_hang():
    def outlast_the_timeout():
        watchdog = join().watchdog
        watchdog.timeout = 1
        wait_until(lambda: watchdog._roll_calls)
        watchdog.timeout = 60
        time.sleep(1)  # for the verdict

    def work():
        toys.at_step(tagging.trainer(runtime("ddp2"), epochs=1), 2, outlast_the_timeout).fit(sentences(22))

    # A false alarm is logged at once, but the run may finish before the watchdog ends it.
    assert [(each.code, "Error:" in each.err) for each in Ranks(2, work).wait()] == [(0, False)] * 2


@pytest.mark.parametrize("layout", ["sum2", "ddp2"])
def test_data_that_one_rank_cannot_read_is_an_error_on_all_and_the_steps_so_far_are_saved(layout):
    class Broken(toys.Noisy):
        def __getitem__(self, index):
            if index == 21:
                raise sr.DataError("Sample 21 is broken.")
            return super().__getitem__(index)

    def work():
        with pytest.raises(sr.DataError, match="Sample 21"):
            toys.trainer("run", runtime=runtime(layout)).fit(torch.utils.data.DataLoader(Broken(40)))

    on_ranks(2, work)
    assert toys.saved_steps("run") == [2]


def test_evaluating_on_one_rank_only_is_an_error_and_no_hang():
    def work():
        trainer = tagging.trainer(runtime("ddp2"))
        with pytest.raises(sr.ConfigError, match="out of step: rank 0 is at the start of an evaluation"):
            on_rank(0, trainer, 2, lambda: trainer.evaluate(sentences(3))).fit(sentences(22))

    on_ranks(2, work)


def test_a_score_that_only_rank_zero_logs_decides_for_all():
    def work():
        stopping = sr.handlers.EarlyStopping("judged", mode="max", patience=1)
        trainer = tagging.trainer(runtime("ddp2"), epochs=5, handlers=[stopping])
        if sr.rank() == 0:
            trainer.add_event_handler(sr.Events.EVALUATION_COMPLETED, lambda: sr.log("judged", 1.0))
        return trainer.fit(sentences(22), sentences(3)).epoch

    assert on_ranks(2, work) == [2, 2]


def test_rank_zero_alone_prints_and_the_log_has_the_lines_of_all():
    def work():
        trainer = tagging.trainer(runtime("ddp2"), "run")
        toys.at_step(trainer, 2, lambda: logging.getLogger("mine").warning("hello from %d", sr.rank())).fit(
            sentences(22)
        )

    first, second = Ranks(2, work).wait()
    assert "Finished at step 8" in first.err
    assert (second.code, second.err) == (0, "")
    log = Path("run/train.log").read_text()
    assert all(f"[rank {rank}] WARNING mine: hello from {rank}" in log for rank in range(2))
    assert log.count("Finished at step 8") == 1


def test_every_rank_can_catch_an_error_that_they_share_and_one_prints_it():
    def work():
        try:
            tagging.trainer(runtime("ddp3"), step_fn=lambda model, batch: {}["the fault of all"]).fit(sentences(22))
        except KeyError:
            sys.excepthook(*sys.exc_info())  # as Python does with one that is not caught
            print("caught")

    outcomes = Ranks(3, work).wait()
    assert [each.out for each in outcomes] == ["caught\n"] * 3
    assert sum(each.err.count("Traceback") for each in outcomes) == 1


@pytest.mark.parametrize(
    ("kind", "cause", "is_own"),
    [
        ("ncclSystemError: System call failed.", "Error while creating shared memory segment /dev/shm/nccl-x", True),
        ("ncclRemoteError: A call failed possibly due to a network error.", "Connection closed by peer gpu07", False),
    ],
)
def test_an_error_of_nccl_keeps_its_cause(kind, cause, is_own):
    def fail():
        raise torch.distributed.DistBackendError(f"NCCL error in: NCCLUtils.cpp:77\n{kind}\nLast error:\n{cause}")

    outcomes = Ranks(2, lambda: on_rank(1, tagging.trainer(runtime("ddp2"), "run"), 2, fail).fit(sentences(22))).wait()
    assert cause in outcomes[1].err
    assert cause in toys.record("run")["error"]
    assert ("Traceback" in outcomes[1].err, "lost contact" in outcomes[1].err) == (is_own, not is_own)


def test_two_ranks_with_the_same_gpu_are_refused_on_every_rank():
    def work():
        refuse_shared_gpus(f"one of host {sr.rank()}", "cuda:0", join().peers)
        with pytest.raises(sr.ConfigError, match="Ranks 0 and 2 were both given the GPU cuda:0") as refusal:
            refuse_shared_gpus(f"one of host {sr.rank() % 2}", "cuda:0", join().peers)
        return refusal.value.is_on_every_rank

    assert on_ranks(3, work) == [True] * 3


def test_ranks_that_have_all_begun_the_same_collectives_hang_if_a_gpu_does_not_move():
    def work():
        join()._mark_gpu = lambda: lambda: sr.rank() != 1
        trainer = impatient_from(2, tagging.trainer(runtime("ddp2"), "run"))
        toys.at_step(trainer, 2, lambda: time.sleep(1000)).fit(sentences(22))

    outcomes = Ranks(2, work).wait()
    assert [each.code for each in outcomes] == [1, 1]
    assert "The GPU of rank 1 has been stuck" in outcomes[0].err


def test_the_watchdog_has_ended_when_fit_returns_even_if_the_store_is_slow():
    def work():
        Watchdog._answer_roll_call = lambda self: time.sleep(0.6)
        toys.at_step(tagging.trainer(runtime("ddp2"), epochs=1), 4, lambda: time.sleep(0.3)).fit(sentences(22))
        return [each.name for each in threading.enumerate() if each.name == "samerun-watchdog"]

    assert on_ranks(2, work) == [[], []]

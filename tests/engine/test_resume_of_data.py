"""A plain engine with `Checkpoint` reads the same batches after a resume, whatever its data draws or counts."""

import gc
import multiprocessing
import random
import signal

import numpy as np
import pytest
import torch
import toys
from processes import forked
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

import samerun as sr
from samerun import Events

SAMPLES = list(range(12))


def seeded():
    return torch.Generator().manual_seed(1)


class Augmented:
    def __init__(self):
        self.transforms = [np.random.default_rng(0).random, random.Random(0).random]
        self.generators = {
            "numpy": np.random.default_rng(1),
            "legacy": np.random.RandomState(2),
            "python": random.Random(3),
        }

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        drawn = [*(each() for each in self.transforms), *(each.random() for each in self.generators.values())]
        return index + sum(drawn) + sr.rng().random()


class Rotating:
    """A sampler that counts its passes as each one ends."""

    def __init__(self):
        self.passes = 0

    def __len__(self):
        return len(SAMPLES)

    def __iter__(self):
        yield from np.roll(SAMPLES, self.passes).tolist()
        self.passes += 1


LOADERS = {
    "generator": lambda: DataLoader(SAMPLES, 4, shuffle=True, generator=seeded()),
    "short last batch": lambda: DataLoader(SAMPLES, 5, shuffle=True, generator=seeded()),
    "sampler": lambda: DataLoader(SAMPLES, 4, sampler=RandomSampler(SAMPLES, generator=seeded())),
    "weighted": lambda: DataLoader(SAMPLES, 4, sampler=WeightedRandomSampler([1.0] * 12, 12, generator=seeded())),
    "set_epoch": lambda: DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES, 2, 0)),
    "counting sampler": lambda: DataLoader(SAMPLES, 4, sampler=Rotating()),
    "dataset": lambda: DataLoader(Augmented(), 4, shuffle=True),
}


def read(loader, folder=None, pause=None, prepare=None, **length):
    """What one start of a script sees. It validates with the loader's own generator, as many scripts do."""
    sr.seed(0)
    seen = []
    engine = sr.Engine(lambda engine, batch: seen.append((batch.tolist(), torch.rand(()).item())))
    if isinstance(loader.sampler, DistributedSampler):
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: loader.sampler.set_epoch(engine.state.epoch))
    engine.add_event_handler(Events.DATALOADER_STOP_ITERATION, seen.append, "end of the data")
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: list(DataLoader([0], generator=loader.generator)))
    if folder:
        sr.handlers.Checkpoint({}, folder).attach(engine)
    if pause:
        engine.add_event_handler(pause, lambda: engine.interrupt())
    if prepare:
        prepare(engine)
    engine.run(loader, **(length or {"max_epochs": 3}))
    return seen


PAUSES = [Events.ITERATION_COMPLETED(once=2), Events.EPOCH_COMPLETED(once=1), Events.ITERATION_COMPLETED(once=5), None]


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("length", [{"max_epochs": 3}, {"max_iters": 11, "epoch_length": 4}])
def test_a_loader_with_its_own_generator_or_counter_resumes_to_the_same_batches(make, length, caplog):
    assert [each for pause in PAUSES for each in read(make(), "run", pause, **length)] == read(make(), **length)
    assert not caplog.messages


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_resume_in_the_same_order_and_persistent_ones_warn_once_of_what_they_draw(persistent):
    def make():
        generator = None if persistent else seeded()
        return DataLoader(SAMPLES, 4, shuffle=True, num_workers=1, persistent_workers=persistent, generator=generator)

    def compare():
        gc.disable()  # a loader that is collected with its paused engine waits seconds for its worker
        assert [each for pause in PAUSES for each in read(make(), "run", pause)] == read(make())
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler raises when a worker ends
        for worker in multiprocessing.active_children():
            worker.terminate()

    outcome = forked(compare)
    assert (outcome.code, outcome.err.count("set persistent_workers=False")) == (0, len(PAUSES) * persistent), (
        outcome.err
    )


def test_a_generator_that_the_checkpoint_lacks_is_named(caplog):
    read(DataLoader(SAMPLES, 4, shuffle=True), "run", PAUSES[0])
    read(LOADERS["generator"](), "run")
    (message,) = caplog.messages
    assert "data.generator is not in both" in message


def test_data_that_a_handler_has_set_must_be_set_again_and_then_goes_on_where_it_stopped():
    def script(folder=None, pause=None, sets_it_again=True):
        later = DataLoader(range(100, 116), 4, shuffle=True, generator=seeded())

        def switch(engine):
            engine.set_data(later)
            engine.state.epoch_length = len(later)

        def prepare(engine):
            engine.add_event_handler(Events.EPOCH_STARTED(once=2), switch)
            if sets_it_again:
                engine.add_event_handler(Events.STARTED, lambda: engine.state.epoch >= 2 and switch(engine))

        return read(DataLoader(SAMPLES, 4), folder, pause, prepare)

    first = script("run", PAUSES[2])
    with pytest.raises(sr.ResumeError, match=r"set_data\(\) with it in a handler of STARTED"):
        script("run", sets_it_again=False)
    assert first + script("run") == script()


def test_a_finished_run_of_max_iters_does_nothing_more_until_it_is_made_longer():
    lengths = [read(LOADERS["generator"](), "run", max_iters=most) for most in (5, 5, 8)]
    assert lengths[1] == []
    assert lengths[0] + lengths[2] == read(LOADERS["generator"](), max_iters=8)


def test_a_killed_run_ends_an_epoch_early_as_the_unbroken_one_does():
    def make(folder):
        engine = sr.Engine(lambda engine, batch: engine.state.seen.append(batch))
        engine.state.seen = []
        engine.state_dict_user_keys.append("seen")
        sr.handlers.Checkpoint({}, folder, every=2).attach(engine)
        engine.fit = lambda: engine.run(range(4), max_epochs=2)
        return toys.at_step(engine, 2, lambda: engine.terminate_epoch(skip_epoch_completed=True))

    toys.fit_until_killed(lambda: make("run"), 3)
    assert make("run").fit().seen == [0, 1, 0, 1, 2, 3]

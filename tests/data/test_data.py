"""Which samples make each step, and what a resume reads."""

import dataclasses
import os
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as tud
from torch.utils.data import DataLoader

import samerun as sr
from samerun.data import loader
from samerun.data.batches import Position
from samerun.data.columns import Columns
from samerun.data.loader import BatchLoader
from samerun.data.spec import describe, for_training
from samerun.parallel.layout import Layout


def batches_of(data, run_dir=None, pause=None, **options):
    seen = []
    trainer = toys.stepping(seen.append, run_dir=run_dir, **{"batch_size": None, "epochs": 2, **options})
    (toys.paused_at(trainer, pause) if pause else trainer).fit(data)
    return [(batch["id"] if isinstance(batch, dict) else batch).tolist() for batch in seen]


def flat(batches):
    return [item for batch in batches for item in batch]


class Numbers(tud.Dataset):
    def __init__(self, count):
        self.count, self.read = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return index


class Jitter(tud.IterableDataset):
    def __iter__(self):
        return (number + random.random() for number in range(11))


class Counting(tud.IterableDataset):
    """Keeps its place, and shifts its values with each pass that it has completed."""

    def __init__(self, count):
        self.count, self.at, self.passes, self.read = count, 0, 0, 0

    def __iter__(self):
        while self.at < self.count:
            self.at, self.read = self.at + 1, self.read + 1
            yield 100 * self.passes + self.at + np.random.rand()
        self.at, self.passes = 0, self.passes + 1

    def state_dict(self):
        return {"at": self.at, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class Reshuffling(tud.Sampler):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.random.permutation(11), self.epoch).tolist())


class Buckets:
    def __iter__(self):
        order = torch.randperm(11).tolist()
        while order:
            size = random.randint(1, 4)
            yield order[:size]
            order = order[size:]


class ShufflesInPlace:
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        random.shuffle(self.items)
        return iter(self.items)


class CountsPasses(tud.IterableDataset):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(range(self.passes, self.passes + 7))


class OnlyLists(tud.Dataset):
    def __len__(self):
        return 7

    def __getitems__(self, indices):
        return indices


class AsDataset(ShufflesInPlace, tud.IterableDataset):
    pass


def hub_stream():
    return datasets.Dataset.from_dict({"id": list(range(11))}).to_iterable_dataset(num_shards=3)


KINDS = {
    "shuffled": lambda: DataLoader(Numbers(11), 3, shuffle=True),
    "drop_last": lambda: DataLoader(Numbers(11), 3, shuffle=True, drop_last=True),
    "weighted": lambda: DataLoader(
        Numbers(11), 3, sampler=tud.WeightedRandomSampler(range(1, 12), 11, generator=torch.Generator())
    ),
    "subset sampler": lambda: DataLoader(Numbers(20), 3, sampler=tud.SubsetRandomSampler(range(5, 16))),
    "custom sampler": lambda: DataLoader(Numbers(11), 3, sampler=Reshuffling()),
    "batch sampler": lambda: DataLoader(Numbers(11), batch_sampler=Buckets()),
    "batch sampler that shuffles in place": lambda: DataLoader(
        Numbers(7), batch_sampler=ShufflesInPlace([[0, 1], [2], [3, 4], [5, 6]])
    ),
    "stream that shuffles in place": lambda: DataLoader(AsDataset(list(range(7))), 3),
    "stream that counts its passes": lambda: DataLoader(CountsPasses(), 3),
    "dataset that reads only lists": lambda: DataLoader(OnlyLists(), 3, shuffle=True),
    "prebuilt batches": lambda: DataLoader(list(torch.arange(11).split(3)), None, shuffle=True),
    "random collate": lambda: DataLoader(Numbers(11), 3, collate_fn=lambda items: torch.tensor(items) + torch.rand(1)),
    "persistent workers": lambda: DataLoader(Numbers(11), 3, shuffle=True, num_workers=2, persistent_workers=True),
    "replayed stream": lambda: DataLoader(Jitter(), 3),
    "stream in a worker": lambda: DataLoader(Counting(11), 3, num_workers=2),
    "stateful stream": lambda: DataLoader(Counting(11), 3),
    "stateful stream of whole batches": lambda: DataLoader(Counting(12), 3),
    "stateful stream, drop_last": lambda: DataLoader(Counting(11), 3, drop_last=True),
    "stateful stream of one short batch": lambda: DataLoader(Counting(2), 3),
    "hub stream": lambda: DataLoader(hub_stream(), 3),
    "hub stream in a worker": lambda: DataLoader(hub_stream(), 3, num_workers=1),
    "hub stream with a shuffle buffer": lambda: DataLoader(hub_stream().shuffle(seed=1, buffer_size=4), 3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pausing_after_every_step_gives_the_batches_of_an_unbroken_run(kind):
    expected = batches_of(KINDS[kind](), epochs=3)
    pieces = [batches_of(KINDS[kind](), "run", pause=step, epochs=3) for step in range(1, len(expected) + 1)]
    assert flat(pieces) == expected
    assert batches_of(KINDS[kind](), "run", epochs=3) == []


@pytest.mark.parametrize("data", [list(range(11)), Numbers(11), torch.arange(11), np.arange(11)])
def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(data):
    seen = flat(batches_of(data, batch_size=4))
    assert sorted(seen[:11]) == sorted(seen[11:]) == list(range(11))
    assert seen[:11] != seen[11:]
    assert seen == flat(batches_of(list(range(11)), batch_size=3))
    assert seen != flat(batches_of(data, batch_size=4, seed=1))


def test_a_loader_is_read_as_a_description():
    shuffled, data = batches_of(Numbers(7), batch_size=3), Numbers(7)
    assert batches_of(DataLoader(data, 3, shuffle=True)) == shuffled
    assert batches_of(DataLoader(data, 3, sampler=tud.DistributedSampler(data, num_replicas=2, rank=1))) == shuffled
    assert batches_of(DataLoader(data), batch_size=3, epochs=1) == [[0, 1, 2], [3, 4, 5], [6]]
    assert batches_of(DataLoader(data, 3, drop_last=True), epochs=1) == [[0, 1, 2], [3, 4, 5]]
    weighted = flat(batches_of(DataLoader(data, 5, sampler=tud.WeightedRandomSampler([0, 0, 9, 0, 1, 0, 0], 100))))
    assert set(weighted) == {2, 4}
    assert 160 < weighted.count(2) < 200
    assert weighted[:100] != weighted[100:]


def test_epoch_length_cuts_epochs_while_the_data_carries_on():
    expected = [[0, 1], [2, 3], [4], [0, 1], [2, 3], [4], [0, 1], [2, 3]]
    options = {"data": DataLoader(Numbers(5), 2), "run_dir": "run", "epoch_length": 2, "epochs": 4}
    assert batches_of(**options, pause=4) + batches_of(**options) == expected
    assert toys.curve("run", "epoch") == [1, 1, 2, 2, 3, 3, 4, 4]


def test_a_resume_reads_no_earlier_sample():
    before = flat(batches_of(Numbers(100), "run", pause=9, batch_size=10, epochs=1))
    data = Numbers(100)
    batches_of(data, "run", batch_size=10, epochs=1)
    assert sorted(data.read) == sorted(set(range(100)) - set(before))


def test_a_stream_says_how_it_resumes_and_one_with_state_is_not_replayed(caplog):
    batches_of(Counting(100), "stateful", pause=9, batch_size=10, epochs=1)
    stream = Counting(100)
    batches_of(stream, "stateful", batch_size=10, epochs=1)
    assert stream.read == 10
    batches_of(hub_stream(), batch_size=3)
    assert "replay" not in caplog.text
    assert "resumes through its state_dict" in caplog.text
    for pause in (2, None):
        batches_of(Jitter(), "plain", pause=pause, batch_size=3)
    assert "by replay from its start, since it has no state_dict: 6 samples now" in caplog.text


def test_tensors_are_sliced_a_batch_at_a_time_and_never_changed():
    reads = []

    class Watched(torch.Tensor):
        def __getitem__(self, rows):
            reads.append(rows)
            return super().__getitem__(rows)

    values = torch.arange(30.0)
    part = tud.Subset(tud.Subset(tud.TensorDataset(values.as_subclass(Watched)), range(5, 30)), range(20))
    seen = []
    toys.stepping(lambda batch: seen.append(batch[0].add_(1).tolist()), batch_size=10, epochs=1).fit(DataLoader(part))
    assert (len(reads), flat(seen)) == (2, list(range(6, 26)))
    assert values.tolist() == list(range(30))


class Draws(tud.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(()).item(), sr.rng().random()])


def test_augmentation_depends_on_the_position_alone():
    plain = flat(batches_of(DataLoader(Draws(), 4, shuffle=True)))
    assert flat(batches_of(DataLoader(Draws(), 4, shuffle=True, num_workers=2), micro=3)) == plain
    assert flat(batches_of(DataLoader(Draws(), 5, shuffle=True))) == plain
    assert len({draw for row in plain for draw in row[1:]}) == 20 * 4


def test_rows_may_be_counted_from_the_end_and_images_keep_their_memory_format():
    images, seen = torch.randn(5, 3, 2, 2).contiguous(memory_format=torch.channels_last), []
    subset = torch.utils.data.Subset(torch.utils.data.TensorDataset(images, torch.arange(5)), [-1, 0, -2])
    toys.stepping(seen.append, steps=1).fit(DataLoader(subset))
    assert seen[0][1].tolist() == [4, 0, 3]
    assert torch.equal(seen[0][0], images[[4, 0, 3]])
    assert seen[0][0].is_contiguous(memory_format=torch.channels_last)


def test_workers_are_real_and_their_setup_sees_the_users_dataset():
    def setup(worker):
        tud.get_worker_info().dataset.count = -1

    class Pids(Numbers):
        def __getitem__(self, index):
            return os.getpid() * self.count

    pids = set(flat(batches_of(DataLoader(Pids(8), 2, num_workers=2, worker_init_fn=setup), epochs=1)))
    assert len(pids) == 2
    assert all(pid < 0 and pid != -os.getpid() and not Path(f"/proc/{-pid}").exists() for pid in pids)


@given(
    count=st.integers(1, 12), batch_size=st.integers(1, 8), micro=st.none() | st.integers(1, 5), ranks=st.integers(1, 4)
)
def test_the_ranks_of_any_layout_share_out_the_same_micro_batches(count, batch_size, micro, ranks):
    def first_batch(rank, size, micro):
        feed = BatchLoader(
            for_training(Numbers(count), batch_size), Layout(torch.device("cpu"), rank, size), 0, True, micro
        )
        return [(part.key, part.data.tolist()) for part in next(feed.batches(Position())).micro_batches]

    dealt = sorted(part for rank in range(ranks) for part in first_batch(rank, ranks, micro))
    assert dealt == first_batch(0, 1, micro or -(-min(batch_size, count) // ranks))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (DataLoader(Numbers(9), 3), {"batch_size": 4}, "batch_size=4 and the DataLoader has batch_size=3"),
        (Numbers(9), {}, "No batch size"),
        ([], {"batch_size": 2}, "no samples"),
        (DataLoader(Numbers(2), 3, drop_last=True), {}, "drop_last"),
        (iter(range(4)), {"batch_size": 2}, "only once"),
        (iter(range(4)), {"batch_size": 2, "epochs": None, "steps": 3}, "ran dry after 2 steps"),
        (Jitter(), {"batch_size": 2, "schedule": sr.Schedule("cosine")}, "Give steps"),
        (Jitter(), {"batch_size": 2, "schedule": sr.Schedule(warmup="5%")}, "no length"),
        ([torch.zeros(2), torch.zeros(3)], {"batch_size": 2}, r"shape \(\d,\).*collate_fn"),
        ((torch.zeros(2), torch.zeros(3)), {"batch_size": 2}, "one row per sample"),
        ("train.csv", {"batch_size": 2}, "Cannot take a str"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(sr.SamerunError, match=message):
        batches_of(data, **options)


def test_a_half_read_iterator_is_refused_rather_than_skipped_into():
    numbers, trainer = iter(range(20)), toys.paused_at(toys.stepping(len, steps=4, batch_size=2), 2)
    trainer.fit(numbers)
    with pytest.raises(sr.ConfigError, match="Pass a new one"):
        trainer.fit(numbers)


def test_labels_in_a_list_beside_a_tensor_are_a_column():
    x, y = toys.points(16)
    rows = [{"x": row, "y": label} for row, label in zip(x, y, strict=True)]
    by_name = toys.trainer(
        step_fn=lambda model, batch: torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])
    )
    assert by_name.fit(rows, {"x": x, "y": y.tolist()}).metrics == toys.trainer().fit((x, y.tolist()), (x, y)).metrics


def test_reading_ahead_changes_no_bit_and_keeps_an_error_for_the_step_that_has_it():
    class Logged(toys.Noisy):
        def __getitem__(self, index):
            reads.append(subject.state.iteration)
            if len(reads) > breaks_after:
                raise sr.DataError("a broken sample")
            return super().__getitem__(index)

    def source(may_read_ahead):
        return dataclasses.replace(describe(Logged(40)), may_read_ahead=may_read_ahead)

    subject, reads, breaks_after = toys.trainer("plain"), [], 1000
    subject.fit(source(False), toys.Noisy(5))
    subject, reads, breaks_after = toys.trainer("ahead"), [], 7 * 8
    done = toys.iterations(subject)
    with pytest.raises(sr.DataError, match="a broken sample"):
        toys.at_step(subject, 2, lambda: done.append(len(reads))).fit(source(True), toys.Noisy(5))
    assert done == [1, 2, 3 * 8, 3, 4, 5, 6, 7]
    subject, breaks_after = toys.trainer("ahead"), 1000
    subject.fit(source(True), toys.Noisy(5))
    toys.assert_same_run("ahead", "plain")


@pytest.mark.parametrize(
    ("seconds", "is_hinted"),
    [
        ({"sample": 1, "step": 1}, True),
        ({"sample": 1, "step": 5}, False),
        ({"sample": 0.001}, False),
        ({"first sample": 60, "step": 1}, False),
        ({"count": 5, "step": 1}, False),
        ({"slice": 5, "step": 1}, False),
    ],
)
def test_the_hint_about_waiting_for_data_appears_only_where_its_advice_helps(seconds, is_hinted, monkeypatch, caplog):
    spent, take = [1e-3], Columns.take
    monkeypatch.setattr(loader, "perf_counter", lambda: sum(spent))

    def taking(name, result):
        spent.append(seconds.get(name, 0))
        return result

    class Slow(Numbers):
        def __getitem__(self, index):
            return taking("sample" if self.read else "first sample", super().__getitem__(index))

    monkeypatch.setattr(Columns, "take", lambda *arguments: taking("slice", take(*arguments)))
    trainer = toys.stepping(lambda _: taking("step", 0), batch_size=4, count_fn=lambda batch: taking("count", 4))
    with caplog.at_level("INFO", "samerun"):
        trainer.fit(torch.arange(20) if "slice" in seconds else Slow(20))
    assert "Finished at step 15" in caplog.text
    assert ("Waiting for data" in caplog.text) == is_hinted

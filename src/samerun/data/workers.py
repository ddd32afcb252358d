"""Loader workers that leave signals to the trainer, and never outlive it."""

import gc
import signal
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from samerun.base import torch_compat
from samerun.base.signals import PAUSE_SIGNALS, exit_with_parent
from samerun.data.batches import GlobalBatch, Order


class Workers:
    """Runs reading in the processes of a torch `DataLoader`, configured by `options`."""

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        setup = _WorkerSetup(dataset, options.get("worker_init_fn"))
        self._options: dict[str, Any] = {
            **options,
            "worker_init_fn": setup,
            "batch_size": None,
            "collate_fn": _unchanged,
        }
        self._orders = _Orders()
        self._loader: DataLoader[Any] | None = None
        self._running: Any = None

    def map(self, read: Callable[[Order], GlobalBatch], orders: Iterator[Order]) -> Iterator[GlobalBatch]:
        """`read` of every order, in order. Persistent workers stay for the next call."""
        self._orders.pending = orders
        if self._loader is None:
            self._loader = DataLoader(_Call(read), sampler=self._orders, **self._options)  # type: ignore[arg-type]
        return self._start(self._loader)

    def relay(self, produce: Callable[[], Iterator[GlobalBatch]]) -> Iterator[GlobalBatch]:
        """What `produce` yields, made in a single worker, since a stream has one order."""
        return self._start(DataLoader(_Produce(produce), **{**self._options, "num_workers": 1}))

    def close(self) -> None:
        if self._running is not None:
            for process in torch_compat.shut_down_workers(self._running):
                process.kill()  # one that is stuck in a sample has ignored torch's SIGTERM
            self._running = None

    def _start(self, loader: DataLoader[Any]) -> Iterator[GlobalBatch]:
        # Workers inherit the mask, which shields them until they have handlers of their own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
        try:
            batches = self._running = iter(loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return _naming_a_dead_worker(batches)


def _naming_a_dead_worker(batches: Iterator[GlobalBatch]) -> Iterator[GlobalBatch]:
    """torch names one itself, unless it dies just as its batch is being received."""
    try:
        yield from batches
    except (ConnectionError, EOFError) as error:
        if "DataLoader worker" in str(error):  # raised by the dataset
            raise
        raise RuntimeError("DataLoader worker died while sending a batch. It may have run out of memory.") from error


class _WorkerSetup:
    def __init__(self, dataset: Any, users_setup: Callable[[int], None] | None) -> None:
        self._dataset = dataset
        self._users_setup = users_setup

    def __call__(self, worker_id: int) -> None:
        # Terminals and job schedulers signal every process, but the step in hand still needs its workers.
        for number in PAUSE_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
        gc.freeze()  # a collection would write to every inherited object, and so copy the pages that they are on
        exit_with_parent()  # torch's own watchdog misses a parent that died before the worker was up
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # the user's, not our wrapper
        if self._users_setup is not None:
            self._users_setup(worker_id)


class _Orders:
    pending: Iterator[Order]

    def __iter__(self) -> Iterator[Order]:
        return self.pending


class _Call:
    def __init__(self, read: Callable[[Order], GlobalBatch]) -> None:
        self._read = read

    def __getitem__(self, order: Order) -> GlobalBatch:
        return self._read(order)


class _Produce(IterableDataset[GlobalBatch]):
    def __init__(self, produce: Callable[[], Iterator[GlobalBatch]]) -> None:
        self._produce = produce

    def __iter__(self) -> Iterator[GlobalBatch]:
        return self._produce()


def _unchanged(batch: Any) -> Any:
    return batch

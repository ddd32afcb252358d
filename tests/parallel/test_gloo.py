"""Ranks that cannot reach each other over gloo."""

import os
import time

import pytest
import torch.distributed as dist
from ranks import Ranks, on_ranks
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers a backend that stands in for NCCL)

import samerun as sr
from samerun.parallel import gloo
from samerun.parallel.world import join


def make_a_group_without_gloo():
    dist.init_process_group("fake", store=dist.FileStore("store", 2), rank=sr.rank(), world_size=2)


@pytest.mark.parametrize("set_up", [lambda: None, make_a_group_without_gloo], ids=["our group", "the user's"])
def test_a_wrong_network_interface_on_one_rank_is_soon_an_error_on_all_that_names_the_variable(set_up, monkeypatch):
    monkeypatch.setattr(gloo, "_CONNECT_SECONDS", 0.5)

    def work():
        if sr.rank() == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "nowhere0"
        set_up()
        join()

    outcomes = Ranks(2, work).wait(20)
    for rank, outcome in enumerate(outcomes):
        assert f"ConfigError: Rank {rank} on " in outcome.err
        assert ("beside NCCL" in outcome.err, "set GLOO_SOCKET_IFNAME" in outcome.err) == (True, True)
    assert "It is 'nowhere0' here" in outcomes[1].err


@pytest.mark.long
@pytest.mark.parametrize("set_up", [lambda: None, make_a_group_without_gloo], ids=["our group", "the user's"])
def test_a_rank_that_starts_late_is_waited_for(set_up, monkeypatch):
    monkeypatch.setattr(gloo, "_CONNECT_SECONDS", 2)

    def work():
        set_up()
        time.sleep(4 * sr.rank())
        return join().peers.gather("ranks", sr.rank())

    assert on_ranks(2, work) == [[0, 1]] * 2

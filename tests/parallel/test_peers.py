"""Exchanging values between ranks, directly and through gloo."""

import copy
import random
import socket
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import toys
from ranks import on_ranks
from torch import nn

from samerun.parallel.sockets import LocalSockets
from samerun.parallel.world import join


@pytest.mark.parametrize("count", [2, 5])
def test_messages_of_any_length_arrive_in_rank_order_both_ways(count):
    def message(rank, turn):
        draw = random.Random(100 * turn + rank)
        return draw.randbytes(draw.choice([0, 1, 470, 9000, 700_000]))

    def work():
        world = join()
        assert (world.peers.wires is not None) == (sys.platform == "linux")
        for turn in range(12):
            for peers in (world.peers, world.background_peers):
                assert peers.gather("a test", message(peers.rank, turn)) == [message(r, turn) for r in range(count)]

    on_ranks(count, work)


@pytest.mark.parametrize("width", [8, 400, 2600])
def test_gradients_are_summed_alike_whatever_their_size(width):
    """Gathered, reduced by gloo, and in DDP's buckets."""

    def gradients():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 3))
        model.unused = nn.Parameter(torch.ones(2))
        optimizer, found = torch.optim.SGD(model.parameters(), lr=0), []
        optimizer.register_step_pre_hook(lambda *_: found.extend(copy.deepcopy(p.grad) for p in model.parameters()))
        toys.trainer(None, model, optimizer, steps=1).fit(toys.points(7))
        return found

    expected = gradients()
    assert [gradient is None for gradient in expected] == [True] + [False] * 6
    torch.testing.assert_close(on_ranks(2, gradients), [expected] * 2)


def sockets_of_two(meddle=lambda value: value):
    values, meeting, made = [None, None], threading.Barrier(2), [None, None]

    def be(rank):
        def gather(value):
            values[rank] = meddle(value)
            meeting.wait()
            gathered = list(values)
            meeting.wait()
            return gathered

        made[rank] = LocalSockets.connect(rank, [1], gather)

    (other := threading.Thread(target=be, args=[1])).start()
    be(0)
    other.join()
    return made


def test_ranks_that_cannot_reach_each_other_get_no_sockets():
    def on_another_host(value):
        return (value[0] + "-elsewhere", value[1]) if isinstance(value, tuple) else value

    assert sockets_of_two(on_another_host) == [None, None]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has abstract sockets")
def test_a_caller_without_the_password_is_not_heard_and_silence_ends_in_an_error():
    def call_first(value):
        if isinstance(value, tuple):
            with socket.socket(socket.AF_UNIX) as stranger:
                stranger.connect(value[0])
                stranger.sendall(bytes(17) + b"bad")
        return value

    first, second = sockets_of_two(call_first)
    heard = bytearray(3)
    second.send_recv(1, memoryview(b"yes"), memoryview(bytearray()))
    first.send_recv(1, memoryview(b""), memoryview(heard))
    assert heard == b"yes"
    first.timeout = 0.01
    with pytest.raises(dist.DistError, match="No answer"):
        first.send_recv(1, memoryview(b""), memoryview(heard))

"""A plain engine on two processes, where it is the script that has to join the ranks."""

import shutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
from ranks import Ranks, on_ranks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import samerun as sr
from samerun import Events
from samerun.parallel.world import join


def own_batches():
    return [toys.points(4, 10 * sr.rank() + number) for number in range(3)]


def train(model, after_backward=None, data=None, prepare=None, epochs=2, kind=torch.optim.Adam):
    optimizer = kind(model.parameters(), lr=0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(batch[0]), batch[1])).backward()
        if after_backward:
            after_backward(loss)
        optimizer.step()
        return loss.item()

    engine = sr.Engine(step)
    sr.metrics.RunningAverage().attach(engine, "loss")
    if prepare:
        prepare(engine, optimizer)
    engine.run(data or own_batches(), max_epochs=epochs)
    return model


def evaluate(data):
    sr.create_supervised_evaluator(toys.plain_net(), {"loss": sr.metrics.Loss(F.cross_entropy)}).run(data)


def average(tensors):
    for each in tensors:
        dist.all_reduce(each.data.div_(2))


def said_by(work, joins=True):
    """All that the ranks print, and their exit codes."""
    outcomes = Ranks(2, lambda: (joins and join(), work(), None)[-1]).wait()
    return "".join(outcome.err for outcome in outcomes), [outcome.code for outcome in outcomes]


UNJOINED = {
    "no process group": lambda: [train(toys.plain_net()) for _ in range(2)],
    "the same data on each": lambda: train(toys.plain_net(), data=[toys.points(4)] * 3),
    "only the loss is reduced": lambda: train(toys.plain_net(), lambda loss: average([loss])),
    "the wrapper is bypassed": lambda: train(DistributedDataParallel(toys.plain_net()).module, epochs=40),
}


@pytest.mark.parametrize("case", UNJOINED)
def test_ranks_that_each_train_their_own_copy_are_told_once(case):
    said, codes = said_by(UNJOINED[case], joins=case != "no process group")
    assert (said.count("Trainer(update_fn=...)"), codes) == (1, [0, 0]), said


def test_scripts_that_join_their_ranks_raise_no_alarm():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def leave_at_the_end(engine, optimizer):
        engine.add_event_handler(Events.COMPLETED, lambda: dist.destroy_process_group())

    def work():
        train(DistributedDataParallel(toys.plain_net()))
        train(
            DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(2)))),
            kind=lambda parameters, lr: ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr),
        )
        train(fully_shard(toys.plain_net(), mesh=dist.init_device_mesh("cpu", (2,))))
        model = toys.plain_net()
        train(model, lambda loss: average(each.grad for each in model.parameters()))
        train(model, prepare=lambda engine, _: engine.on(Events.EPOCH_COMPLETED)(lambda: average(model.parameters())))
        evaluate([toys.points(4)])
        if sr.rank() == 0:
            evaluate(own_batches())
            train(torch.nn.Linear(4, 3))
        dist.barrier()
        train(DistributedDataParallel(toys.plain_net()), prepare=leave_at_the_end)

    assert said_by(work) == ("", [0, 0])
    assert said_by(lambda: evaluate(own_batches()), joins=False) == ("", [0, 0])


def test_metrics_that_each_rank_has_of_its_own_share_are_told_once():
    said, codes = said_by(lambda: [evaluate(own_batches()) for _ in range(2)])
    assert (said.count("only the batches of its own process"), codes) == (1, [0, 0]), said


def saving(folder, epochs=3, pause=None, every=1):
    """A DDP script. `folder` is formatted with the rank."""
    join()
    model = DistributedDataParallel(toys.noisy_net())

    def prepare(engine, optimizer):
        if path := folder and folder.format(sr.rank()):
            sr.handlers.Checkpoint({"model": model, "optimizer": optimizer}, path, every=every).attach(engine)
        if pause:
            toys.paused_at(engine, pause)

    return {name: each.tolist() for name, each in train(model, prepare=prepare, epochs=epochs).state_dict().items()}


def test_a_folder_for_each_rank_resumes_exactly_unless_the_folders_are_out_of_step():
    assert said_by(lambda: saving("cut-{}", pause=4)) == ("", [0, 0])
    for rank in range(2):
        shutil.copytree(f"cut-{rank}", f"uneven-{rank}")
    for cut, whole in on_ranks(2, lambda: (saving("cut-{}"), saving(None))):
        assert cut == whole
    shutil.rmtree(toys.checkpoint("uneven-1", 4))
    said, codes = said_by(lambda: saving("uneven-{}"))
    assert ("resumed from different iterations: 4, 3" in said, codes) == (True, [1, 1]), said


def test_a_checkpoint_on_rank_0_alone_is_told_at_the_start_and_refused_on_resume():
    def work(epochs):
        return lambda: saving(None if sr.rank() else "run", epochs)

    said, codes = said_by(work(1))
    assert (said.count("Rank 1 has no Checkpoint"), codes) == (1, [0, 0]), said
    said, codes = said_by(work(2))
    assert ("has resumed from iteration 3, and rank 1 has no Checkpoint" in said, codes[0]) == (True, 1), said


def test_one_folder_for_all_ranks_and_saving_by_the_clock_are_told():
    said, codes = said_by(lambda: saving("run"))
    assert ("each with a folder of its own" in said, codes) == (True, [1, 1]), said
    said, codes = said_by(lambda: saving("run-{}", every="10 minutes"))
    assert (said.count("Give it in steps or epochs"), codes) == (1, [0, 0]), said

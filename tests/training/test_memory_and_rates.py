"""`micro_batch_size="auto"` and `find_lr`."""

import copy

import pytest
import torch
import torch.nn.functional as F
import toys
from torch.utils.data import DataLoader

import samerun as sr

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


def hungry(run_dir, micro, fits=lambda step: 2, **options):
    """Asks the allocator for more than any machine has, in the backward pass of a micro-batch that is too large."""
    sizes = []

    def exhaust(*_):
        torch.empty(1 << 60, dtype=torch.uint8)

    def step(model, batch):
        logits = model(batch[0])
        sizes.append(len(logits))
        sr.log("size", len(logits))
        if len(logits) > fits(trainer.state.iteration):
            logits.register_hook(exhaust) if model.training else exhaust()
        return F.cross_entropy(logits, batch[1])

    trainer = toys.trainer(run_dir, step_fn=step, micro=micro, **options)
    return trainer, sizes


@pytest.mark.parametrize("workers", [0, 2])
def test_auto_halves_repeats_the_update_and_remembers_the_size(workers):
    loader = DataLoader(TRAIN, shuffle=True, num_workers=workers)
    hungry("fixed", 2)[0].fit(loader, VALID)
    trainer, sizes = hungry("auto", "auto")
    toys.paused_at(trainer, 7).fit(loader, VALID)
    assert sizes[:4] == [8, 4, 2, 2]
    trainer, sizes = hungry("auto", "auto")
    trainer.fit(loader, VALID)
    assert max(sizes) == 2
    toys.assert_same_run("fixed", "auto")


def test_running_out_in_a_later_micro_batch_of_a_stream_loses_no_sample_and_no_gradient():
    def stream():
        return zip(*toys.points(40, dtype=torch.float64), strict=True)

    calls = iter(range(1, 1000))
    plain = toys.trainer(model=toys.plain_net(torch.float64), steps=5)
    auto, sizes = hungry(
        None, "auto", lambda step: 1 if next(calls) in (1, 5) else 8, model=toys.plain_net(torch.float64), steps=5
    )
    plain.fit(stream())
    auto.fit(stream())
    assert sizes[:7] == [8, 4, 4, 4, 4, 2, 2]
    torch.testing.assert_close(auto.model.state_dict(), plain.model.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize(("micro", "advice"), [(None, '"auto"'), ("auto", "Even one sample")])
def test_memory_that_cannot_be_found_is_an_error_with_advice(micro, advice):
    with pytest.raises(RuntimeError, match=advice):
        hungry(None, micro, lambda step: 0, model=toys.plain_net())[0].fit(TRAIN)


def test_find_lr_suggests_a_rate_that_trains_well():
    def final_loss(rate):
        model = toys.plain_net()
        return toys.trainer(model=model, lr=rate, batch_size=32).fit(data, data).metrics["loss"]

    data = toys.points(400)
    sweep = toys.trainer(model=toys.plain_net(), batch_size=32).find_lr(data, end=100)
    assert sweep.rates[0] == pytest.approx(1e-6)
    assert len(sweep.losses) == len(sweep.rates) < 100
    assert (
        final_loss(sweep.suggestion) < min(final_loss(sweep.suggestion / 100), final_loss(sweep.suggestion * 100)) / 2
    )


def test_find_lr_leaves_no_trace_even_in_the_middle_of_a_run():
    toys.trainer("whole").fit(TRAIN)
    trainer = toys.paused_at(toys.trainer(), 7)
    for _ in range(2):
        before = copy.deepcopy(
            [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], torch.get_rng_state()]
        )
        trainer.find_lr(toys.Noisy(400))
        toys.assert_identical(
            [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"], torch.get_rng_state()], before
        )
        trainer.fit(TRAIN)
    toys.assert_identical(trainer.model.state_dict(), toys.weights("whole"))

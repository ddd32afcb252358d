"""The fingerprint of a run's final weights."""

from hashlib import blake2b

import pytest
import torch
import toys
from ranks import on_each_layout, runtime
from safetensors.torch import load_file
from tagging import sentences, tagger, trainer

import samerun as sr

DATA = toys.points(16)


def fingerprint_of(model, **options):
    return toys.trainer(model=model, epochs=0, **options).fit(DATA).fingerprint


def test_it_does_not_depend_on_how_the_same_weights_are_split():
    found = on_each_layout(
        lambda layout: trainer(runtime(layout), model=tagger(), epochs=0).fit(sentences(8)).fingerprint,
        ["one", "sum2", "fsdp2", "tensor2"],
    )
    (fingerprint,) = {each for by_rank in found.values() for each in by_rank}
    assert len(fingerprint) == 16


def test_it_stays_the_same_from_release_to_release():
    model = torch.nn.Linear(4, 3)
    model.load_state_dict({"weight": torch.arange(12.0).view(3, 4), "bias": torch.ones(3)})
    digests = [
        blake2b(each.detach().numpy().tobytes(), digest_size=8).hexdigest() for each in (model.bias, model.weight)
    ]
    assert fingerprint_of(model) == blake2b("".join(map(repr, digests)).encode(), digest_size=8).hexdigest()


@pytest.mark.parametrize("name", ["0.weight", "1.running_var", "4.bias"])
def test_one_bit_in_any_tensor_changes_it(name):
    changed = toys.noisy_net()
    changed.state_dict()[name].view(torch.int32).view(-1)[-1] ^= 1
    assert fingerprint_of(changed) != fingerprint_of(toys.noisy_net()) == fingerprint_of(toys.noisy_net())


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda value: torch.sparse_coo_tensor([[5], [7]], [value], (1 << 24, 1 << 24), check_invariants=True),
        lambda value: torch.nested.nested_tensor([torch.ones(2), torch.full([3], value)], layout=torch.jagged),
        lambda value: torch.full([2], value).as_subclass(Tagged),
    ],
    ids=["sparse", "jagged", "subclass"],
)
def test_it_reads_the_values_of_any_kind_of_tensor(make):
    models = [toys.plain_net() for _ in range(3)]
    for model, value in zip(models, (1.0, 1.0, 2.0), strict=True):
        model.register_buffer("odd", make(value))
    first, same, other = map(fingerprint_of, models)
    assert first == same != other


def test_it_is_that_of_the_exported_average_and_only_a_finished_run_has_one(caplog):
    def fit(epochs, pause_at=None):
        subject = toys.trainer("run", epochs=epochs, handlers=[sr.handlers.Ema(0.5)])
        found = (toys.paused_at(subject, pause_at) if pause_at else subject).fit(DATA).fingerprint
        assert toys.record("run")["fingerprint"] == found
        return found

    first = fit(epochs=1)
    assert f"The fingerprint of the final weights is {first}." in caplog.text
    exported = toys.noisy_net()
    exported.load_state_dict(load_file("run/model/model.safetensors"))
    assert first == fit(epochs=1) == fingerprint_of(exported)
    assert fit(epochs=2, pause_at=3) is None
    assert fit(epochs=2) not in (None, first)

"""Programs as people port them. Each takes the options of `toys.trainer`, and returns what `check` needs."""

import argparse
import collections
import copy

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr
from samerun import Events

TRAIN, VALID = toys.points(40), toys.points(11, seed=1)


class Net(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 8), middle or nn.Dropout(0.3), nn.Linear(8, 3)
        self.hparams, self.activation = argparse.Namespace(gain=1.0), torch.tanh

    def forward(self, x):
        return self.last(self.middle(self.activation(self.first(x)))) * self.hparams.gain


def net(middle=lambda: None):
    sr.seed(0)
    return Net(middle())


def on(event, action, **options):
    """`action(trainer)` is a handler of `event`."""
    subject = toys.trainer(model=net(), **options)
    subject.add_event_handler(event, action)
    return subject, TRAIN, VALID


# State that handlers change or hold


def dropout_by_epoch(**options):
    def change(trainer):
        trainer.model.middle.p = 0.3 * trainer.state.epoch % 0.7
        trainer.model.hparams.gain = 1 + trainer.state.epoch / 10

    return on(Events.EPOCH_STARTED, change, **options)


def smoothing_by_epoch(**options):
    loss_fn = nn.CrossEntropyLoss()
    change = lambda trainer: setattr(loss_fn, "label_smoothing", trainer.state.epoch / 10)  # noqa: E731
    return on(Events.EPOCH_COMPLETED, change, loss_fn=loss_fn, **options)


def activation_by_epoch(events=Events.EPOCH_STARTED, **options):
    def change(trainer):
        trainer.model.activation = torch.tanh if trainer.state.epoch <= 1 else torch.sin

    return on(events, change, **options)


def attributes_of_every_kind(**options):
    def step(model, batch):
        scale = model._gain + subject.gain + float(model.bank.sum()) + len(subject.state.seen["epochs"])
        return F.cross_entropy(model(batch[0]) * scale / 9, batch[1])

    def change(trainer):
        trainer.model._gain = trainer.gain = 1 / trainer.state.epoch
        trainer.model.bank[1234] += 1
        vars(trainer.state).setdefault("seen", collections.defaultdict(list))["epochs"].append(trainer.state.epoch)

    subject, *data = on(Events.EPOCH_STARTED, change, step_fn=step, **options)
    subject.model.bank = np.zeros(5000)
    return subject, *data


def weight_in_a_closure(events=Events.EPOCH_STARTED, **options):
    beta = 0.1

    def step(model, batch):
        logits = model(batch[0])
        return F.cross_entropy(logits, batch[1]) + beta * logits.square().mean()

    def anneal(trainer):
        nonlocal beta
        beta = 0.1 * max(trainer.state.epoch, 1)

    return on(events, anneal, step_fn=step, **options)


class Scaled(torch.utils.data.Dataset):
    def __init__(self):
        self.scale = 1

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return TRAIN[0][index] * self.scale, TRAIN[1][index]


def curriculum(**options):
    data = Scaled()
    subject, *_ = on(Events.EPOCH_STARTED, lambda trainer: setattr(data, "scale", trainer.state.epoch), **options)
    return subject, data, VALID


class Decay:
    def __init__(self):
        self.calls = 0

    def attach(self, trainer):
        @trainer.on(Events.ITERATION_COMPLETED)
        def shrink():
            self.calls += 1
            trainer.model.last.weight.detach().mul_(1 - self.calls / 100)

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, saved):
        self.calls = saved["calls"]


def attached_by_hand(**options):
    subject = toys.trainer(model=net(), **options)
    Decay().attach(subject)
    return subject, TRAIN, VALID


def scheduler_in_a_handler(**options):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    schedulers = {"all": [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)]}
    subject = toys.trainer(model=model, optimizer=optimizer, **options)
    subject.add_event_handler(Events.ITERATION_COMPLETED, lambda: [each.step() for each in schedulers["all"]])
    return subject, TRAIN, VALID


class Impatient:
    def __init__(self):
        self.seen = 0

    def __call__(self, trainer):
        self.seen += 1
        if self.seen == 2:
            trainer.terminate()


def stopper_without_state_dict(**options):
    return on(Events.EVALUATION_COMPLETED, Impatient(), **options)


def average_outside(**options):
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + F.mse_loss(model(batch[0]), average(batch[0]))

    def follow(trainer):
        for slow, fast in zip(average.parameters(), trainer.model.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.5)

    average = copy.deepcopy(net()).requires_grad_(False).eval()
    return on(Events.ITERATION_COMPLETED, follow, step_fn=step, **options)


def initialised_at_the_start(**options):
    def initialise(trainer):
        nn.init.normal_(trainer.model.last.weight)
        trainer.optimizer.param_groups[0]["lr"], trainer.state.seen = 0.02, 0

    def count(trainer):
        trainer.state.seen += 1
        trainer.optimizer.param_groups[0]["lr"] *= 1 - trainer.state.seen / 100

    subject, *data = on(Events.STARTED, initialise, **options)
    subject.add_event_handler(Events.ITERATION_COMPLETED, count)
    return subject, *data


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8), persistent=False)

    def forward(self, x):
        centred = x - self.centre
        self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
        return centred


def non_persistent_buffer(**options):
    return toys.trainer(model=net(Centring), **options), TRAIN, VALID


# Loaders and batches


class Negating(DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield -x + torch.rand(4) / 10, y


def loader_with_its_own_loop(**options):
    train = Negating(TensorDataset(*TRAIN), batch_size=8, shuffle=True, generator=torch.Generator().manual_seed(1))
    return toys.trainer(model=net(), **options), train, Negating(TensorDataset(*VALID), batch_size=4)


class Tagger(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.rnn, self.out, self.hidden = nn.GRU(4, 8, batch_first=batch_first), nn.Linear(8, 3), None


def _on_sequences(shape, step, batch_first, **options):
    sr.seed(0)
    batches = [(torch.randn(*shape, 4), torch.randint(3, shape)) for _ in range(5)]
    subject = toys.trainer(model=Tagger(batch_first), step_fn=step, batch_size=None, **options)
    return subject, DataLoader(batches, batch_size=None)


def _tag(model, batch):
    return F.cross_entropy(model.out(model.rnn(batch[0])[0]).flatten(0, 1), batch[1].flatten())


def time_first(shape=(8, 6), **options):
    return _on_sequences(shape, _tag, batch_first=False, **options)


def samples_first(**options):
    return _on_sequences((8, 6), _tag, batch_first=True, **options)


def turned_in_the_step(shape=(8, 6), **options):
    step = lambda model, batch: _tag(model, [each.transpose(0, 1) for each in batch])  # noqa: E731
    return _on_sequences(shape, step, batch_first=False, **options)


def carried_hidden_state(**options):
    def step(model, batch):
        rows = len(batch[0])
        outputs, hidden = model.rnn(batch[0], model.hidden and F.pad(model.hidden[0], (0, 0, 0, rows))[:, :rows])
        model.hidden = (hidden.detach(),)
        return F.cross_entropy(model.out(outputs).flatten(0, 1), batch[1].flatten())

    return _on_sequences((8, 6), step, batch_first=True, **options)


# Layers and steps that mix samples


def batch_norm(kind=nn.BatchNorm1d, **options):
    return toys.trainer(model=net(lambda: kind(8)), **options), TRAIN, VALID


def contrastive(noise=0, **options):
    def step(model, batch):
        features = model(batch[0] + noise * torch.randn_like(batch[0]) if noise else batch[0])
        return F.cross_entropy(features @ features.T, torch.arange(len(features)))

    return toys.trainer(model=net(), step_fn=step, **options), TRAIN, VALID


def gathering(train=41, valid=None, **options):
    def step(model, batch):
        logits = model(batch[0])
        if dist.is_initialized():
            dist.all_gather([torch.zeros(3) for _ in range(2)], logits.detach().mean(0))
        return F.cross_entropy(logits, batch[1])

    return toys.trainer(model=net(), step_fn=step, **options), toys.points(train), valid and toys.points(valid)


# Models that change shape


def pruned(**options):
    def change(trainer):
        if trainer.state.epoch > 1:
            prune.l1_unstructured(trainer.model.first, "weight", amount=0.3)
        if trainer.state.epoch == 2:
            prune.random_unstructured(trainer.model.last, "bias", amount=1)
        if trainer.state.epoch == 3:
            prune.remove(trainer.model.last, "bias")

    return on(Events.EPOCH_STARTED, change, **options)


def growing(**options):
    def grow(trainer):
        trainer.model.middle = nn.Linear(8, 8)
        trainer.optimizer.add_param_group({"params": trainer.model.middle.parameters()})

    return on(Events.ITERATION_COMPLETED(once=2), grow, **options)

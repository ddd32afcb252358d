"""A ported program gives the run that it meant, or is told why not."""

import collections
import functools
import logging
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
import toys
import zoo
from accelerate.data_loader import prepare_data_loader
from ranks import Ranks, on_ranks, runtime
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel

import samerun as sr
from samerun import Events
from samerun.data import spec

EXACT = [
    zoo.dropout_by_epoch,
    zoo.smoothing_by_epoch,
    functools.partial(zoo.weight_in_a_closure, Events.STARTED | Events.EPOCH_STARTED),
    functools.partial(zoo.activation_by_epoch, Events.STARTED | Events.EPOCH_STARTED),
    functools.partial(zoo.weight_in_a_closure, Events.ITERATION_STARTED),
    zoo.attributes_of_every_kind,
    zoo.attached_by_hand,
    zoo.scheduler_in_a_handler,
    zoo.initialised_at_the_start,
    zoo.non_persistent_buffer,
    zoo.loader_with_its_own_loop,
    zoo.carried_hidden_state,
    zoo.pruned,
]


def name_of(program):
    return getattr(getattr(program, "func", program), "__name__", "")


def fit(program, pause_at=99, **options):
    subject, *data = program(**options)
    toys.paused_at(subject, pause_at).fit(*data)
    return subject


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("program", EXACT, ids=name_of)
def test_it_resumes_to_the_same_bits_with_no_alarm(program, caplog):
    whole = fit(program, run_dir="whole")
    for step in (4, 7, 10, 12, 99, 99):  # the last start finds it finished
        resumed = fit(program, step, run_dir="run")
    toys.assert_same_run("run", "whole")
    toys.assert_identical(resumed.model.state_dict(), whole.model.state_dict())
    assert warnings_in(caplog) == []


@pytest.mark.long
@pytest.mark.parametrize("layout", ["sum2", "fsdp2"])
def test_they_resume_to_the_same_bits_on_two_processes(layout):
    programs = [each for each in EXACT if layout == "sum2" or each is not zoo.pruned]

    def work():
        for number, program in enumerate(programs):
            for run, step in (("whole", 99), ("run", 7), ("run", 12), ("run", 99)):
                fit(program, step, run_dir=f"{run}{number}", runtime=runtime(layout), every="never")

    on_ranks(2, work)
    for number in range(len(programs)):
        toys.assert_same_run(f"run{number}", f"whole{number}")


def test_a_plain_engine_with_a_checkpoint_resumes_them_to_the_same_bits_too(caplog):
    def run(folder, pause_at):
        model = zoo.net(Habits)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
        engine, evaluator = sr.create_supervised_trainer(model, optimizer, F.cross_entropy), sr.Engine(lambda e, b: b)
        engine.model, scheduler = model, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        engine.add_event_handler(Events.STARTED, lambda: nn.init.normal_(model.last.weight))
        engine.add_event_handler(Events.EPOCH_STARTED, lambda: setattr(model.hparams, "gain", engine.state.epoch))
        engine.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: prune.l1_unstructured(model.first, "weight", 9))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        evaluator.add_event_handler(Events.COMPLETED, lambda: scheduler.step())
        zoo.Decay().attach(engine)
        sr.handlers.Checkpoint({"model": model, "optimizer": optimizer}, folder).attach(engine)
        toys.paused_at(engine, pause_at).run(DataLoader(TensorDataset(*zoo.TRAIN), 8, shuffle=True), max_epochs=4)
        return model.state_dict()

    *_, resumed = (run("run", step) for step in (3, 7, 13, 99, 99))
    toys.assert_identical(resumed, run("whole", 99))
    assert warnings_in(caplog) == []


def test_changing_dropout_by_epoch_gives_what_a_plain_loop_does():
    def step(model, batch):
        seen.append((model.middle.p, model.hparams.gain))
        return F.cross_entropy(model(batch[0]), batch[1])

    seen = []
    for pause in (7, 99):
        fit(zoo.dropout_by_epoch, pause, run_dir="run", step_fn=step, evaluate_every="never")
    assert seen == [(0.3 * epoch % 0.7, 1 + epoch / 10) for epoch in (1, 2, 3) for _ in range(5)]


def test_a_change_to_the_config_of_a_transformers_model_is_kept_and_its_own_bookkeeping_is_not(caplog):
    def program(**options):
        def step(model, batch):
            output = model(input_ids=batch, labels=batch, output_hidden_states=True)
            return output.loss + model.config.penalty * output.hidden_states[1].square().mean()

        sr.seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=9, penalty=0.0))
        subject = toys.trainer(model=model, step_fn=step, checkpoints=sr.Checkpoints(best="loss"), **options)
        subject.add_event_handler(Events.EPOCH_STARTED, lambda: model.config.update({"penalty": subject.state.epoch}))
        return subject, *torch.randint(9, (2, 24, 5))

    for run, step in (("whole", 99), ("run", 4), ("run", 99)):
        fit(program, step, run_dir=run)
    toys.assert_same_run("run", "whole")
    assert [each for each in caplog.records if each.name.startswith("samerun") and each.levelname == "WARNING"] == []


def test_an_attribute_that_the_run_has_not_changed_is_the_constructors():
    fit(zoo.smoothing_by_epoch, 7, run_dir="run")
    subject, *data = zoo.smoothing_by_epoch(run_dir="run")
    subject.model.middle.p = 0.05
    subject.fit(*data)
    assert subject.model.middle.p == 0.05


def test_a_rollback_takes_attributes_back():
    def make(handlers):
        def step(model, batch):
            model.calls.append(len(model.calls))
            model.total += 1
            vars(model).setdefault("first_late_step", subject.state.iteration) if len(model.calls) > 3 else None
            return F.cross_entropy(model(batch[0]), batch[1])

        model = zoo.net()
        model.calls, model.total = [], torch.zeros(())
        subject = toys.trainer(f"run{len(handlers)}", model, step_fn=step, handlers=handlers, steps=5)
        subject.fit(zoo.TRAIN)
        return model.calls, model.total.item(), model.first_late_step

    class Once(sr.Handler):
        has_gone_back = False

        def checkpoint_steps(self):
            return [0]

        def rolls_back_to(self, trainer, loss):
            is_due = trainer.state.iteration == 5 and not self.has_gone_back
            self.has_gone_back |= is_due
            return 0 if is_due else None

    assert make([Once()]) == make([]) == ([0, 1, 2, 3, 4], 5, 4)


class Habits(nn.Module):
    """What a `forward` commonly keeps that needs no saving, or must not be restored by halves."""

    def __init__(self):
        super().__init__()
        self.is_built, self.cached_length = False, 0
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.shared = self.alias = torch.zeros(8)

    def forward(self, x):
        if not self.is_built:
            self.is_built, self.helper = True, functools.partial(torch.mul, other=2)
        if len(x) > self.cached_length:
            self.cached_length, self.table = len(x), torch.arange(len(x))[:, None] / 10
        self.last = torch.distributions.Normal(x, 1)
        self.shared += self.training / 100
        return self.helper(x) + self.table[: len(x)] + self.alias


@pytest.mark.parametrize("processes", [1, 2])
def test_caches_helpers_and_shared_tensors_survive_evaluations_and_resumes_with_no_alarm(processes):
    def program(**options):
        setting = runtime("sum2", eval_batch_size=11)
        return toys.trainer(model=zoo.net(Habits), batch_size=7, runtime=setting, **options), zoo.TRAIN, zoo.VALID

    def work():
        for run, step in (("whole", 99), ("run", 6), ("run", 8), ("run", 99)):
            fit(program, step, run_dir=run)

    on_ranks(processes, work)
    toys.assert_same_run("run", "whole")
    assert "WARNING" not in Path("run/train.log").read_text()


class Keyed(nn.Module):
    """Its table is valid for as long as its key says so."""

    def __init__(self, key):
        super().__init__()
        self.make_key, self.key = key, None
        self.register_buffer("table", torch.zeros(1, 1), persistent=False)

    def forward(self, x):
        if self.key != self.make_key(x):
            self.key, self.table = self.make_key(x), torch.linspace(1, 2, len(x))[:, None]
        return x * self.table


class Hooking(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_hooked, self.inner = False, nn.Linear(8, 8)

    def forward(self, x):
        if not self.is_hooked:
            self.is_hooked = bool(self.inner.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01)))
        return self.inner(x)


class Tallying(nn.Module):
    counts = None

    def forward(self, x):
        self.counts = self.counts or collections.defaultdict(int)
        self.counts[len(self.counts) % 9] += self.training
        self.attention = torch.rand(1100, 1000)
        return x * (1 + sum(self.counts.values()) / 100)


class InitialisedByData(nn.Module):
    def __init__(self):
        super().__init__()
        self.is_initialised, self.shift = False, nn.Parameter(torch.zeros(8))

    def forward(self, x):
        if self.training and not self.is_initialised:
            self.is_initialised, self.shift.data = True, -x.detach().mean(0)
        self.posterior = torch.distributions.Normal(x, 1)
        return x + self.shift


@pytest.mark.parametrize(
    "middle",
    [
        lambda: Keyed(len),
        lambda: Keyed(lambda x: x.shape),
        Hooking,
        Tallying,
        InitialisedByData,
        lambda: torch.jit.trace(nn.Linear(8, 8), torch.ones(8)),
    ],
    ids=[
        "a length as key",
        "a shape as key",
        "a hook behind a flag",
        "a tally beside a large activation",
        "initialised by data",
        "traced",
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_what_a_forward_pass_sets_up_is_neither_undone_by_evaluating_nor_restored_by_halves(middle, caplog):
    def program(**options):
        return toys.trainer(model=zoo.net(middle), **options), zoo.TRAIN, toys.points(8, seed=1)

    for run, step in (("whole", 99), ("run", 7), ("run", 99)):
        fit(program, step, run_dir=run, evaluate_first=True)
    toys.assert_same_run("run", "whole")
    assert (warnings_in(caplog), sum(map(len, toys.contents(toys.checkpoint("run", 15)).values())) < 50_000) == (
        [],
        True,
    )


def test_a_flag_that_a_library_sets_beside_a_function_is_not_restored_without_it(caplog):
    def program(**options):
        sr.seed(0)
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_head=1, n_embd=4, vocab_size=9, use_cache=False))
        subject = toys.trainer(model=model, step_fn=lambda model, x: model(input_ids=x, labels=x).loss, **options)
        subject.add_event_handler(Events.EPOCH_STARTED(once=2), lambda: model.gradient_checkpointing_enable())
        return subject, torch.randint(9, (24, 5))

    fit(program, 5, run_dir="run")
    assert caplog.text.count("_gradient_checkpointing_func (a partial), which a checkpoint cannot hold") == 1
    assert fit(program, run_dir="run").state.status == "finished"


def reads_a_subset(**options):
    data = Subset(TensorDataset(*zoo.TRAIN), list(range(24)))
    subject, *_ = zoo.on(Events.EPOCH_COMPLETED, lambda: setattr(data, "indices", list(range(16, 40))), **options)
    return subject, data


class Opaque(zoo.Decay):
    def state_dict(self):
        return {"calls": object()}


def with_unsaveable_handler(**options):
    Opaque().attach(subject := toys.trainer(model=zoo.net(), **options))
    return subject, zoo.TRAIN


def with_generator_in_the_model(**options):
    model = zoo.net()
    model.noise = torch.Generator().manual_seed(0)
    step = lambda model, batch: F.cross_entropy(model(batch[0] + torch.rand(4, generator=model.noise)), batch[1])  # noqa: E731
    return toys.trainer(model=model, step_fn=step, **options), zoo.TRAIN


class Tempered(nn.Module):
    def forward(self, x):
        return x / SETTINGS["temperature"]


SETTINGS = {"temperature": 1.0}


def with_a_global_in_forward(**options):
    subject = toys.trainer(model=zoo.net(Tempered), **options)
    subject.add_event_handler(Events.EPOCH_STARTED, lambda: SETTINGS.update(temperature=subject.state.epoch + 1))
    return subject, zoo.TRAIN


def with_a_new_hook(**options):
    hook = lambda trainer: trainer.model.first.register_forward_hook(lambda module, x, y: y * 2)  # noqa: E731
    return zoo.on(Events.EPOCH_STARTED(once=2), hook, **options)


def with_a_loss_in_a_closure(**options):
    criterion = nn.CrossEntropyLoss()
    change = lambda trainer: setattr(criterion, "label_smoothing", trainer.state.epoch / 10)  # noqa: E731
    step = lambda model, batch: criterion(model(batch[0]), batch[1])  # noqa: E731
    subject, *data = zoo.on(Events.EPOCH_STARTED, change, step_fn=step, **options)
    subject.add_event_handler(Events.STARTED | Events.EPOCH_STARTED, print)  # which excuses no other handler
    return subject, *data


def with_a_state_carried_over_samples(**options):
    def step(model, batch):
        outputs, hidden = model.rnn(batch[0], model.hidden)
        model.hidden = hidden.detach()
        return model.out(outputs).square().mean()

    return toys.trainer(model=zoo.Tagger(True), step_fn=step, micro=4, **options), (torch.randn(16, 5, 4),)


TOLD = [
    (with_a_new_hook, "changed the hooks of model.first"),
    (with_a_loss_in_a_closure, "has changed criterion (used by <lambda>).label_smoothing"),
    (functools.partial(zoo.weight_in_a_closure, Events.ITERATION_COMPLETED(every=6)), "has changed beta"),
    (with_a_state_carried_over_samples, "rnn starts each micro-batch from the hidden state of other samples"),
    (with_a_global_in_forward, "has changed SETTINGS (used by forward)['temperature']"),
    (zoo.activation_by_epoch, "changed model.activation (a builtin_function_or_method), which a checkpoint cannot"),
    (with_generator_in_the_model, "changed model.noise (a Generator)"),
    (zoo.weight_in_a_closure, "A handler of EPOCH_STARTED has changed beta (used by step), which no checkpoint holds"),
    (zoo.curriculum, "A handler of EPOCH_STARTED has changed dataset.scale"),
    (reads_a_subset, "train.indices[0], train.indices[1], train.indices[2], train.indices[3] and 20 more, which the"),
    (zoo.stopper_without_state_dict, "A handler of EVALUATION_COMPLETED has changed Impatient.seen"),
    (zoo.average_outside, "average (used by step) has changed, and no checkpoint holds it"),
    (with_unsaveable_handler, "The state_dict of Opaque, which a handler uses, is not saved"),
    (
        zoo.growing,
        "The model has changed at step 2: middle was a Dropout and is now a Linear, middle.weight was absent",
    ),
    (functools.partial(zoo.time_first, micro=4), "look time-first: rnn takes the second dimension for the samples"),
    (functools.partial(zoo.time_first, (8, 4), micro=4), "look time-first"),
    (functools.partial(zoo.carried_hidden_state, micro=4), "rnn starts each micro-batch from the hidden state"),
    (functools.partial(zoo.batch_norm, micro=4), "BatchNorm (middle) normalises each micro-batch of 4 by itself"),
]


@pytest.mark.parametrize(("program", "words"), TOLD, ids=lambda each: name_of(each) or "")
def test_what_cannot_be_the_same_is_told_once_with_its_cause(program, words, caplog):
    fit(program, run_dir="run")
    (warning,) = warnings_in(caplog)
    assert words in warning


def keeping_totals(**options):
    losses, totals = [], {"loss": 0.0, "epochs": 0}

    def step(model, batch):
        loss = F.cross_entropy(model(batch[0]), batch[1])
        losses.append(loss.item())
        totals["loss"] += loss.item()
        return loss

    def report():
        print(totals["loss"], max(losses), time.time())
        losses.clear()
        totals["loss"] = 0.0

    subject, _, valid = zoo.on(Events.EPOCH_COMPLETED, report, step_fn=step, **options)
    sampler = DistributedSampler(dataset := zoo.Scaled(), num_replicas=1, rank=0)
    subject.add_event_handler(Events.EPOCH_STARTED, lambda: sampler.set_epoch(subject.state.epoch))
    return subject, DataLoader(dataset, sampler=sampler), valid


def with_frozen_batch_norm(**options):
    subject, *data = zoo.batch_norm(micro=4, handlers=[sr.handlers.Freeze("middle")], **options)
    return subject, *data


def with_registered_average(**options):
    subject, *data = zoo.average_outside(**options)
    subject.register("average", subject.event_handlers(Events.ITERATION_COMPLETED)[0].func.__closure__[0].cell_contents)
    return subject, *data


@pytest.mark.parametrize(
    "program",
    [
        keeping_totals,
        with_registered_average,
        with_frozen_batch_norm,
        zoo.batch_norm,
        zoo.time_first,
        functools.partial(zoo.samples_first, micro=6),
        functools.partial(zoo.turned_in_the_step, micro=4),
        functools.partial(zoo.turned_in_the_step, (8, 4), micro=4),
    ],
    ids=name_of,
)
def test_a_correct_program_raises_no_alarm(program, caplog):
    assert fit(program, run_dir="run").state.status == "finished"
    assert warnings_in(caplog) == []


def test_time_first_inputs_beside_a_label_for_each_sample_are_told_for_any_model(caplog):
    batches = DataLoader([(torch.randn(8, 6, 4), torch.randint(3, (6,)))] * 2, batch_size=None)
    step = lambda model, batch: F.cross_entropy(model(batch[0].mean(0)), batch[1])  # noqa: E731
    toys.trainer(model=zoo.net(), step_fn=step, batch_size=None, micro=4).fit(batches)
    assert "look time-first: beside 8 rows they have a tensor of shape (6,)" in caplog.text


def test_a_handler_that_is_also_registered_is_saved_once_under_its_name():
    subject, handler = toys.trainer("run", zoo.net()), zoo.Decay()
    handler.attach(subject)
    subject.register("decay", handler)
    subject.fit(zoo.TRAIN)
    assert list(subject.parts) == ["decay"]


def test_without_a_checkpoint_a_second_fit_that_initialises_again_is_told(caplog):
    subject = fit(zoo.initialised_at_the_start, 7)
    assert "STARTED" not in caplog.text
    subject.fit(zoo.TRAIN, zoo.VALID)
    assert "A handler of STARTED has changed the model, the optimizer, although the run is at step 7" in caplog.text


def test_a_non_persistent_buffer_is_treated_like_any_other():
    class Persistent(zoo.Centring):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(8))

    def work():
        found = []
        for kind, valid in ((zoo.Centring, zoo.VALID), (zoo.Centring, None), (Persistent, zoo.VALID)):
            (subject := toys.trainer(model=zoo.net(lambda kind=kind: kind()))).fit(zoo.TRAIN, valid)
            found.append([subject.model.middle.centre, subject.model.first.weight.detach()])
        return found

    for by_rank in (on_ranks(1, work), on_ranks(2, work)):
        for found in (each for results in by_rank for each in results):
            toys.assert_identical(found, by_rank[0][0])


def test_a_loaders_own_loop_trains_and_evaluates_as_a_plain_loop_over_it_does():
    class Picky(DataLoader):
        def __iter__(self):
            return ((x * (1 + number), y) for number, (x, y) in enumerate(super().__iter__()) if number != 1)

    train, valid = (Picky(TensorDataset(*each), batch_size=4) for each in (zoo.TRAIN, zoo.VALID))
    subject, model = toys.trainer(model=toys.plain_net(), batch_size=4, epochs=2, micro=3), toys.plain_net()
    state, optimizer = subject.fit(train, valid), torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in [*train, *train]:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(subject.model.state_dict(), model.state_dict())
    x, y = map(torch.cat, zip(*valid, strict=True))
    assert (state.iteration, state.metrics["loss"]) == (18, pytest.approx(F.cross_entropy(model(x), y).item()))


def test_a_loaders_own_loop_that_cannot_make_the_batches_is_told_once(caplog):
    data = TensorDataset(*zoo.TRAIN)
    share = zoo.Negating(data, batch_size=8, sampler=DistributedSampler(data, num_replicas=2, rank=0))
    for loader in (zoo.Negating(data), share, share):
        assert toys.trainer().fit(loader).iteration == 15
    first, second = warnings_in(caplog)
    assert first.startswith("Negating.__iter__ is not called") and "the trainer's batches of 8" in first  # noqa: PT018
    assert "its DistributedSampler gives each rank other samples" in second


def test_loaders_from_accelerate_and_with_persistent_workers_resume_to_the_same_bits():
    def program(make, **options):
        return toys.trainer(model=zoo.net(), **options), make()

    makers = [
        lambda: prepare_data_loader(DataLoader(toys.Noisy(40), 8, shuffle=True), num_processes=1, process_index=0),
        lambda: zoo.Negating(Jittered(), batch_size=8, shuffle=True, num_workers=1, persistent_workers=True),
    ]
    for number, make in enumerate(makers):
        for run, step in (("whole", 99), ("run", 7), ("run", 99)):
            fit(functools.partial(program, make), step, run_dir=f"{run}{number}")
        toys.assert_same_run(f"run{number}", f"whole{number}")


class Jittered(zoo.Scaled):
    def __getitem__(self, index):
        return zoo.TRAIN[0][index] + torch.rand(4), zoo.TRAIN[1][index]


def test_a_run_that_began_without_the_loaders_own_loop_finishes_so_and_is_told(caplog):
    _, loader, _ = zoo.loader_with_its_own_loop()
    toys.paused_at(toys.trainer("run"), 7).fit(spec.describe_loader(loader))  # as samerun 0.1.0 read it
    shutil.copytree("run", "whole")
    toys.trainer("whole").fit(spec.describe_loader(loader))
    toys.trainer("run").fit(loader)
    toys.assert_same_run("run", "whole")
    assert "This run began without calling Negating.__iter__" in caplog.text


def shown_on_two(program, **options):
    return Ranks(2, lambda: bool(fit(program, runtime=runtime("sum2", timeout="10 minutes"), **options))).wait(30)


def test_batch_norm_on_two_processes_is_told_once_with_the_ways_out():
    shown = "".join(each.err for each in shown_on_two(zoo.batch_norm))
    assert (shown.count("normalises each micro-batch of 4"), "GroupNorm" in shown) == (1, True)


def test_sync_batch_norm_trains_on_one_cpu_process_and_is_refused_on_two():
    synced, plain = (fit(zoo.batch_norm, kind=kind) for kind in (nn.SyncBatchNorm, nn.BatchNorm1d))
    toys.assert_identical(synced.model.state_dict(), plain.model.state_dict())
    for outcome in shown_on_two(zoo.batch_norm, kind=nn.SyncBatchNorm):
        assert "SyncBatchNorm (middle) works across processes only on GPUs" in outcome.err


@pytest.mark.parametrize("sizes", [{"train": 41}, {"train": 1}, {"train": 40, "valid": 24}], ids=str)
def test_a_collective_in_a_step_beside_an_idle_rank_is_an_error_and_no_hang(sizes):
    outcomes = shown_on_two(zoo.gathering, **sizes)
    assert [each.code for each in outcomes] == [1, 1]
    assert f"The step calls all_gather in {zoo.__file__}, line" in outcomes[0].err
    assert "sr.BatchLoss" in outcomes[0].err


class Gathered(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        torch.distributed.all_reduce(gradient.sum())
        return gradient


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (Gathered.apply, f"The step calls all_reduce in {__file__}"),
        (
            lambda x: x + functional.all_reduce(x.detach().sum(), "sum", torch.distributed.group.WORLD),
            "a collective, but",
        ),
    ],
    ids=["in the backward pass", "functional"],
)
def test_other_kinds_of_collective_beside_an_idle_rank_do_not_hang_either(call, words):
    def program(**options):
        step = lambda model, batch: F.cross_entropy(call(model(batch[0])), batch[1])  # noqa: E731
        return toys.trainer(model=zoo.net(), step_fn=step, **options), toys.points(9)

    outcomes = shown_on_two(program)
    assert ([each.code for each in outcomes], words in "".join(each.err for each in outcomes)) == ([1, 1], True)


def test_a_handlers_state_that_differs_between_the_ranks_is_told():
    def program(**options):
        subject, handler = toys.trainer("run", zoo.net(), **options), zoo.Decay()
        subject.add_event_handler(Events.ITERATION_COMPLETED, lambda: setattr(handler, "calls", sr.rank()))
        return subject, zoo.TRAIN

    assert shown_on_two(program)[0].err.count("The state of Decay differs between the ranks") == 1


@pytest.mark.parametrize(("train", "warnings"), [(40, 0), (43, 1)])
def test_a_collective_in_a_step_works_while_every_rank_has_a_micro_batch(train, warnings):
    outcomes = shown_on_two(zoo.gathering, train=train, valid=16)
    assert ([each.code for each in outcomes], outcomes[0].err.count("Warning")) == ([0, 0], warnings), outcomes[0].err


def test_a_pruned_runs_weights_keep_their_zeros_and_start_a_new_run():
    trained = fit(zoo.pruned, run_dir="run").model
    model = zoo.net()
    toys.trainer(model=model, steps=0).fit(zoo.TRAIN, init_from="run")
    toys.assert_identical(model.eval()(zoo.VALID[0]), trained.eval()(zoo.VALID[0]))
    assert (model.first.weight == 0).sum() == 10 + 7  # three tenths of 32, and then of the rest

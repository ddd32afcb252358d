import itertools
import logging
import time

import ignite.engine
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr
from samerun import Events

SHARED_EVENTS = [
    "STARTED",
    "EPOCH_STARTED",
    "GET_BATCH_STARTED",
    "GET_BATCH_COMPLETED",
    "DATALOADER_STOP_ITERATION",
    "ITERATION_STARTED",
    "ITERATION_COMPLETED",
    "EPOCH_COMPLETED",
]
COUNTED_EVENTS = [name for name in SHARED_EVENTS[1:] if name != "DATALOADER_STOP_ITERATION"]


class Unsized:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


def traced(library, stop=None):
    trace = []
    engine = library.Engine(lambda engine, batch: trace.append(("batch", batch)))
    for name in [*SHARED_EVENTS, "TERMINATE", "COMPLETED"]:
        engine.add_event_handler(
            library.Events[name], lambda e, name=name: trace.append((name, e.state.epoch, e.state.iteration))
        )
    if stop:
        engine.add_event_handler(library.Events[stop[0]](once=stop[1]), lambda: engine.terminate())
    return engine, trace


@given(
    count=st.integers(1, 6),
    sized=st.booleans(),
    epochs=st.integers(1, 3),
    epoch_length=st.none() | st.integers(1, 8),
    stop=st.none() | st.tuples(st.sampled_from(COUNTED_EVENTS), st.integers(1, 6)),
)
def test_events_batches_and_counters_match_ignite(count, sized, epochs, epoch_length, stop):
    traces = []
    for library in (sr, ignite.engine):
        engine, trace = traced(library, stop)
        engine.run(range(count) if sized else Unsized(count), max_epochs=epochs, epoch_length=epoch_length)
        traces.append(trace)
    assert traces[0] == traces[1]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"every": 4}, [4, 8]),
        ({"once": 3}, [3]),
        ({"once": [2, 9]}, [2, 9]),
        ({"event_filter": lambda e, n: n > 8}, [9, 10]),
    ],
)
def test_filters_choose_the_occurrences(options, expected):
    engine, seen = sr.Engine(lambda e, b: b), []
    engine.add_event_handler(Events.ITERATION_COMPLETED(**options), lambda e: seen.append(e.state.iteration))
    engine.run(range(5), max_epochs=2)
    assert seen == expected


def test_events_combine_and_handlers_take_the_engine_or_not():
    engine, seen = sr.Engine(lambda e, b: b), []

    @engine.on(Events.STARTED | Events.EPOCH_COMPLETED(every=2) | Events.COMPLETED, "with", end="!")
    def with_engine(engine, word, end):
        seen.append(f"{word} {engine.state.epoch}{end}")

    engine.add_event_handler(Events.COMPLETED, seen.append, "without")
    engine.run([0], max_epochs=3)
    assert seen == ["with 0!", "with 2!", "with 3!", "without"]


def test_handlers_can_be_removed_even_while_their_event_fires():
    engine, seen = sr.Engine(lambda e, b: b), []
    handle = engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: (seen.append("first"), handle.remove()))
    with engine.add_event_handler(Events.ITERATION_COMPLETED, seen.append, "second"):
        engine.run(range(2))
    engine.add_event_handler(Events.STARTED, seen.clear)
    engine.remove_event_handler(seen.clear, Events.STARTED)
    engine.run(range(2))
    assert seen == ["first", "second", "second"]


def test_custom_events_count_their_occurrences_or_a_state_attribute():
    class Mine(sr.EventEnum):
        TICK = "tick"
        TOCK = "tock"

    engine, seen = sr.Engine(lambda e, b: [e.fire_event(event) for event in (Mine.TICK, Mine.TICK, Mine.TOCK)]), []
    engine.register_events(*Mine, event_to_attr={Mine.TOCK: "epoch"})
    engine.add_event_handler(Mine.TICK(every=3), lambda e: seen.append(("tick", e.state.iteration)))
    engine.add_event_handler(Mine.TOCK(once=2), lambda e: seen.append(("tock", e.state.iteration)))
    engine.run([0], max_epochs=3)
    assert seen == [("tick", 2), ("tock", 2), ("tick", 3)]


@pytest.mark.parametrize("stop", ["terminate", "interrupt"])
@pytest.mark.parametrize("event", [Events.ITERATION_STARTED, Events.ITERATION_COMPLETED])
@pytest.mark.parametrize("at", [50, 100])
def test_stopping_inside_an_epoch_continues_with_the_next_batch(stop, event, at):
    engine, trace = traced(sr)
    engine.add_event_handler(event(once=at), lambda: getattr(engine, stop)())
    data = list(range(100))
    assert engine.run(data, max_epochs=1).iteration == at
    engine.run(data, max_epochs=1)
    assert [entry[1] for entry in trace if entry[0] == "batch"] == data
    assert [entry for entry in trace if entry[0].startswith("EPOCH")] == [
        ("EPOCH_STARTED", 1, 0),
        ("EPOCH_COMPLETED", 1, 100),
    ]


def test_a_reloaded_engine_runs_only_what_is_left():
    first, _ = traced(sr, stop=("ITERATION_COMPLETED", 4))
    first.run(range(3), max_epochs=2)
    second, trace = traced(sr)
    second.load_state_dict(first.state_dict())
    for max_epochs in (2, 4, 2):
        second.run(range(3), max_epochs=max_epochs)
    assert [entry[1] for entry in trace if entry[0] == "batch"] == [1, 2, 0, 1, 2, 0, 1, 2]
    assert [entry[1] for entry in trace if entry[0] == "EPOCH_STARTED"] == [3, 4]


def test_an_evaluator_starts_afresh_each_time():
    engine, trace = traced(sr)
    for data in (range(2), range(3), Unsized(1), Unsized(2)):
        state = engine.run(data)
    assert [entry[1] for entry in trace if entry[0] == "batch"] == [0, 1, 0, 1, 2, 0, 0, 1]
    assert (state.epoch, state.iteration) == (1, 2)


def test_an_exception_is_raised_unless_a_handler_takes_it():
    engine, caught = sr.Engine(lambda e, b: 1 / b), []
    with pytest.raises(ZeroDivisionError):
        engine.run([1, 0])
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda engine, error: caught.append(type(error)))
    assert engine.run([1, 0]).status == "failed"
    assert caught == [ZeroDivisionError]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda e: e.run([]), "empty"),
        (lambda e: e.run(), "epoch_length"),
        (lambda e: e.run(iter([1]), max_epochs=2), "only once"),
        (lambda e: e.add_event_handler("mine", print), "register_events"),
        (lambda e: e.add_event_handler(Events.STARTED, lambda a, b: None), "cannot be called"),
        (lambda e: e.run([0], max_epochs=2, max_iters=2), "Keep one"),
        (lambda e: e.run([0], max_iters=2) and e.run([0], max_epochs=5), "state.max_iters = None"),
        (lambda e: e.run([0], max_epochs=2) and e.run([0], max_iters=5), "state.max_epochs = None"),
        (lambda e: e.load_state_dict({"epoch": 0, "epoch_length": None, "max_epochs": 2}) or e.run(), "epoch_length"),
        (lambda e: e.load_state_dict({"epoch": 1, "max_epochs": 2}), "needs 'epoch_length'"),
        (lambda e: e.load_state_dict({"epoch": 1, "iteration": 3}), "one of 'epoch' and 'iteration'"),
        (lambda e: e.load_state_dict({"epoch": 3, "epoch_length": 1, "max_epochs": 2}), "at least 3"),
        (lambda e: e.state_dict_user_keys.append("alpha") or e.state_dict(), "Set engine.state.alpha"),
        (lambda e: Events.STARTED(every=0), "at least 1"),
        (lambda e: Events.STARTED(every=2, once=1), "exactly one"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(sr.SamerunError, match=message):
        mistake(sr.Engine(lambda e, b: b))


def test_an_evaluator_that_was_cut_short_takes_other_data_from_its_start():
    engine, trace = traced(sr, stop=("ITERATION_COMPLETED", 2))
    for data in ([1, 2, 3], [5, 6, 7], [5, 6, 7]):
        engine.run(data)
    assert [entry[1] for entry in trace if entry[0] == "batch"] == [1, 2, 5, 6, 7]


@given(
    options=st.fixed_dictionaries(
        {"after": st.integers(0, 9)}, optional={"every": st.integers(1, 4), "before": st.integers(0, 12)}
    )
)
def test_range_filters_and_ending_an_epoch_match_ignite(options):
    traces = []
    for library in (sr, ignite.engine):
        engine, trace = traced(library)
        engine.add_event_handler(library.Events.ITERATION_COMPLETED(**options), trace.append, "chosen")
        engine.add_event_handler(library.Events.ITERATION_COMPLETED(once=6), lambda engine: engine.terminate_epoch())
        engine.run(range(4), max_epochs=3)
        traces.append(trace)
    assert traces[0] == traces[1]


def assert_same_as_ignite(program):
    """`program(engine, events, trace)` must leave the same trace with both libraries."""
    traces = []
    for library in (sr, ignite.engine):
        engine, trace = traced(library)
        program(engine, library.Events, trace)
        traces.append(trace)
    assert traces[0] == traces[1] != []


@given(
    count=st.integers(1, 6), sized=st.booleans(), epoch_length=st.none() | st.integers(1, 8), most=st.integers(1, 14)
)
def test_max_iters_ends_a_run_as_in_ignite(count, sized, epoch_length, most):
    def program(engine, events, trace):
        state = engine.run(range(count) if sized else Unsized(count), max_iters=most, epoch_length=epoch_length)
        trace.append((state.iteration, state.max_iters))

    assert_same_as_ignite(program)


@pytest.mark.parametrize("first", [4, 5])
@pytest.mark.parametrize("make", [lambda: range(9), lambda: iter(range(9))])
def test_a_larger_max_iters_goes_on_with_the_next_batch_and_the_same_one_starts_over(first, make):
    (engine, trace), data = traced(sr), make()
    for most in (first, 7):
        engine.run(data, max_iters=most, epoch_length=4)
    engine.run(range(9), max_iters=7)
    assert [entry[1] for entry in trace if entry[0] == "batch"] == [*range(7), *range(7)]


@given(
    position=st.fixed_dictionaries({"epoch": st.integers(0, 3)})
    | st.fixed_dictionaries({"iteration": st.integers(0, 39)}),
    limit=st.sampled_from([{"max_epochs": 5}, {"max_iters": 44}]),
)
def test_an_epoch_or_an_iteration_alone_loads_as_in_ignite(position, limit):
    def program(engine, events, trace):
        engine.load_state_dict({**position, "epoch_length": 10, **limit})
        trace.append((engine.state.epoch, engine.state.iteration))
        engine.run(range(10))

    assert_same_as_ignite(program)


def test_user_keys_travel_between_ignites_state_dict_and_ours():
    engines = [traced(library)[0] for library in (ignite.engine, sr, sr)]
    for engine in engines:
        engine.state_dict_user_keys.append("losses")
    engines[0].run(range(3), max_epochs=2).losses = [0.5, 0.25]
    for source, target in itertools.pairwise(engines):
        target.load_state_dict(source.state_dict())
    state = engines[2].state
    assert (state.losses, engines[2].state_dict()["losses"], state.iteration) == ([0.5, 0.25], [0.5, 0.25], 6)


@given(event=st.sampled_from(["EPOCH_STARTED", "ITERATION_COMPLETED"]), at=st.integers(1, 3), way=st.integers(0, 2))
def test_other_data_is_taken_when_ignite_takes_it(event, at, way):
    def program(engine, events, trace):
        @engine.on(events[event](once=at))
        def switch():
            if way == 0:
                engine.state.dataloader = "abcde"
            else:
                engine.set_data("abcde")
            if way == 2:
                engine.state.epoch_length = 5

        trace.append(engine.run(range(3), max_epochs=4).dataloader)

    assert_same_as_ignite(program)


def test_a_generator_is_made_anew_when_it_stops_as_in_ignite():
    def program(engine, events, trace):
        engine.add_event_handler(events.DATALOADER_STOP_ITERATION, lambda: engine.set_data(iter(range(3))))
        engine.run(iter(range(3)), max_epochs=3)

    assert_same_as_ignite(program)


@pytest.mark.parametrize("skip", [False, True])
def test_the_closing_events_can_be_skipped_and_handlers_see_their_event_as_in_ignite(skip):
    def program(engine, events, trace):
        engine.add_event_handler(
            event_name=events.ITERATION_COMPLETED(once=2), handler=lambda: engine.terminate_epoch(skip)
        )
        engine.add_event_handler(events.ITERATION_COMPLETED(once=7), lambda: engine.terminate(skip))

        @engine.on(events.EPOCH_STARTED | events.ITERATION_STARTED)
        def note():
            trace.append((engine.last_event_name.name, engine.state.get_event_attrib_value(engine.last_event_name)))

        engine.run(range(4), max_epochs=3)

    assert_same_as_ignite(program)


def test_times_hold_the_last_epoch_and_the_run_with_their_handlers():
    engine, seen = sr.Engine(process_function=lambda engine, batch: time.sleep(0.01)), []
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: seen.append(engine.state.times[Events.EPOCH_COMPLETED]))
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: time.sleep(0.01))
    times = engine.run([0, 0], max_epochs=2).times
    assert min(seen) >= 0.02
    assert times["EPOCH_COMPLETED"] >= seen[1] + 0.01
    assert times["COMPLETED"] >= seen[0] + times["EPOCH_COMPLETED"]


def test_a_logger_that_the_user_has_set_up_hears_of_each_epoch(caplog):
    engine = sr.Engine(lambda engine, batch: batch)
    with caplog.at_level(logging.INFO):
        engine.run([0])
    assert not caplog.messages
    engine.logger = logging.getLogger("mine")
    with caplog.at_level(logging.INFO, "mine"):
        engine.run([0], max_epochs=3)
    assert [message[:7] for message in caplog.messages if "Epoch" in message] == ["Epoch 2", "Epoch 3"]


def test_a_trainer_takes_ignites_names():
    def make():
        trainer = toys.trainer("run")
        trainer.state.seen = []
        trainer.state_dict_user_keys.append("seen")
        trainer.add_event_handler(
            Events.EPOCH_COMPLETED, lambda: trainer.state.seen.append(trainer.last_event_name.name)
        )
        return trainer

    data = toys.Noisy(40)
    toys.paused_at(make(), 6).run(data, max_iters=12)
    state = make().run(data, max_iters=12)
    assert (state.iteration, state.max_iters, state.dataloader) == (12, 12, data)
    assert state.seen == ["EPOCH_COMPLETED"] * 2
    assert state.times["COMPLETED"] > state.times["EPOCH_COMPLETED"] > 0


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda trainer: trainer.set_data([]), r"fit\(\) again"),
        (lambda trainer: setattr(trainer.state, "dataloader", []), r"fit\(\) again"),
        (lambda trainer: trainer.terminate(skip_completed=True), "interrupt"),
        (lambda trainer: trainer.terminate_epoch(True), "epoch_length"),
        (lambda trainer: trainer.load_state_dict({"epoch": 1, "epoch_length": 5, "max_epochs": 3}), "resume_from"),
    ],
)
def test_a_trainer_refuses_what_a_resume_could_not_repeat(mistake, fix):
    trainer = toys.trainer()
    with pytest.raises(sr.ConfigError, match=fix):
        toys.at_step(trainer, 1, lambda: mistake(trainer)).fit(toys.Noisy(40))


def test_a_trainer_says_that_it_never_fires_the_end_of_the_data(caplog):
    toys.trainer().on(Events.DATALOADER_STOP_ITERATION)(print)
    assert "Use EPOCH_COMPLETED" in caplog.text

import ignite.engine
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr
from samerun import Events

SHARED_EVENTS = [
    "STARTED",
    "EPOCH_STARTED",
    "GET_BATCH_STARTED",
    "GET_BATCH_COMPLETED",
    "ITERATION_STARTED",
    "ITERATION_COMPLETED",
    "EPOCH_COMPLETED",
]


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
    stop=st.none() | st.tuples(st.sampled_from(SHARED_EVENTS[1:]), st.integers(1, 6)),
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

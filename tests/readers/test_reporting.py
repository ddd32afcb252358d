"""Changes to the data reach the summary from anywhere, and a long preparation says what it is doing."""

import logging

from processes import wait_until

from samerun.readers import changes, progress
from samerun.readers.parallel_map import map_in_order


def halved(number):
    changes.note("odd numbers rounded down", f"number {number}", number % 2)
    return number // 2


def test_the_notes_of_workers_are_added_up_and_keep_the_first_place():
    with changes.recording() as noted:
        assert list(map_in_order(halved, range(2, 9), workers=2, at_once=2)) == [1, 1, 2, 2, 3, 3, 4]
    assert list(map(changes.describe, noted)) == ["Odd numbers rounded down: 3 (first: number 3)"]


def test_a_long_list_of_changes_says_how_many_it_leaves_out(caplog):
    with changes.recording() as noted:
        for number in range(23):
            changes.note(f"kind {number}", "here")
    changes.warn(noted)
    (message,) = caplog.messages
    assert message.endswith("Kind 19: 1 (here)\n  3 more, which `samerun inspect` lists")


def test_a_preparation_that_blocks_shows_how_far_it_has_come(caplog, monkeypatch):
    monkeypatch.setattr(progress, "FIRST_AFTER_SECONDS", 0.001)
    with caplog.at_level(logging.INFO), progress.shown("Preparing"):
        for item in progress.counted(range(5), "Reading a.csv", "rows", 5):
            if item == 3:
                wait_until(lambda: "Reading a.csv: 3 of 5 rows" in caplog.text)
        wait_until(lambda: caplog.messages[-1].startswith("Preparing ("))
    assert progress._activities == []

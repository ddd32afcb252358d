"""Whatever is in a file, a reader gives a result or one of our errors. The stated limits refuse quickly."""

import gzip
import io
import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import samerun as sr
from samerun.config.loading import load_config
from samerun.readers import documents, text
from samerun.readers.conversations import preferences, prompts
from samerun.readers.conversations.files import Reader, find_files
from samerun.readers.conversations.speakers import Speakers
from samerun.readers.images import reading
from samerun.readers.records import BadRecord, BadRecordPolicy, RecordError
from samerun.readers.tables.reading import read_chunks
from samerun.recipes.dialogue.config import Data
from samerun.recipes.segment import signals

KEYS = ["messages", "role", "content", "user", "assistant", "conversations", "from", "value", "instruction", "output"]
KEYS += ["history", "utterances", "candidates", "personality", "parent_id", "id", "body", "text", "train", "tool_calls"]
KEYS += ["prompt", "chosen", "rejected", "label", "completion"]
KEYS += ["weight", "tools", "speaker", "dialogue", "recipe", "classify", "data", "model", "target", "handlers", "lr"]
LEAVES = st.none() | st.booleans() | st.integers(-1, 2) | st.floats() | st.sampled_from([*KEYS, "", "${", "\ud800"])
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
)
WORDS = [*KEYS[-12:], *'\n\n\n\r,,;\t"|: -[]{}1é\0', "1 ", "__eou__", "[10:00] <a> ", "your persona: ", "1,5", "```"]


def saved(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


WHOLE = [
    *(
        saved(lambda out, kind=kind: Image.linear_gradient("L").resize((9, 9)).save(out, kind))
        for kind in ("PNG", "JPEG", "TIFF", "GIF")
    ),
    saved(lambda out: np.savez(out, data=np.ones((12, 2)), labels=np.arange(12) % 2)),
    gzip.compress(b"a,b\n1,2\n", mtime=0),
]
CONTENTS = st.one_of(
    st.lists(JSON, max_size=3).map(lambda values: "\n".join(map(json.dumps, values)).encode()),
    st.builds(
        str.encode,
        st.lists(st.sampled_from(WORDS), max_size=40).map("".join),
        st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    ),
    st.builds(
        lambda whole, at, junk: whole[:at] + junk + whole[at + 1 :],
        st.sampled_from(WHOLE),
        st.integers(0, 300),
        st.binary(max_size=2),
    ),
    st.binary(max_size=30),
)


def by_record(path, read):
    for record in prompts.records_in(prompts.find_files([path]), None, preferences.KEYS):
        with suppress(RecordError):  # which gets its place from the caller
            isinstance(record, BadRecord) or read(record)


READERS = {
    "table": lambda path: list(read_chunks(path, ["text"])),
    "table without a header": lambda path: list(read_chunks(path, ["-1"], needs_header=False)),
    "conversations": lambda path: list(Reader(options := Data(on_error="skip")).read(find_files([path], options))),
    "prompts": lambda path: by_record(path, lambda record: prompts.read(record, Speakers({}), None)),
    "preferences": lambda path: by_record(path, lambda record: preferences.read(record, Speakers({}))),
    "documents": lambda path: list(
        documents.chunks(path, documents.container_of(path, None, None), "text", None, BadRecordPolicy("skip"))
    ),
    "image": lambda path: reading.load(path, 3, (4, 4)),
    "signals": lambda path: signals.read(path, None, needs_labels=True),
    "config": lambda path: load_config(str(path), ["recipe=classify"]),
}


@pytest.mark.parametrize("reader", READERS)
@settings(max_examples=2000 if os.environ.get("FULL_GAUNTLET") else 100)
@given(content=CONTENTS)
def test_any_file_gives_a_result_or_an_error_that_says_where(reader, content):
    (path := Path("input")).write_bytes(content)
    try:
        READERS[reader](path)
    except sr.SamerunError as error:
        assert reader == "config" or "input" in str(error)  # noqa: PT017  (a config's errors name the key)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (1 << 21), "has over 1 MB"),
        ("a: " + "[" * 40 + "]" * 40, "nested too deeply"),
        (LAUGHS, "over 10,000 values"),
        ("a: &a [*a]", "nested too deeply"),
    ],
    ids=["size", "nesting", "aliases", "a circle"],
)
def test_a_config_beyond_a_limit_is_refused(content, message):
    Path("big.yaml").write_text(content)
    with pytest.raises(sr.ConfigError, match=message):
        load_config("big.yaml", [])


def test_a_record_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text, "LONGEST_LINE", 100)
    Path("input").write_text('{"text": "short"}\n' + json.dumps({"text": "long " * 30}))
    with pytest.raises(sr.DataError, match="input, line 2, has over 100 characters"):
        READERS["documents"](Path("input"))

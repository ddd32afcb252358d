"""Every format is read into the same conversations."""

import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr
from samerun.readers.conversations.files import Reader, find_files
from samerun.recipes.dialogue.config import Data

SAID = ["Café?", "Yes, 2.", "Sugar?", "No."]
EXCHANGES = list(zip(["user", "assistant"] * 2, SAID, strict=True))
MESSAGES = {"messages": [{"role": role, "content": said} for role, said in EXCHANGES]}


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def read(*paths, **options):
    options = Data(**options)
    return list(Reader(options).read(find_files(list(map(Path, paths)), options)))


def written(content, name="data", **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read(name, **options)


def spoken(conversations):
    return [[(turn.speaker, turn.text) for turn in each.turns] for each in conversations]


def learned(conversations):
    return [turn.text for each in conversations for turn in each.turns[1:] if not turn.is_context]


FORMATS = {
    "json lines": lines(MESSAGES),
    "json list": json.dumps([MESSAGES], indent=2, ensure_ascii=False),
    "in a fence": f"```json\n// exported\n{lines(MESSAGES)}```\n",
    "one object": json.dumps(MESSAGES, indent=2),
    "parts": lines({"messages": [{"role": r, "content": [{"type": "text", "text": s}]} for r, s in EXCHANGES]}),
    "sharegpt": lines(
        {"conversations": [{"from": r, "value": s} for r, s in zip(["human", "gpt"] * 2, SAID, strict=True)]}
    ),
    "alpaca": lines({"instruction": SAID[2], "input": "", "output": SAID[3], "history": [SAID[:2]]}),
    "personachat": lines(
        {
            "train": [
                {"personality": [], "utterances": [{"history": SAID[:n], "candidates": ["x", SAID[n]]} for n in (1, 3)]}
            ]
        }
    ),
    "parlai": "1 Café?\tYes, 2.\t\tx|Yes, 2.\n2 Sugar?\tNo.\n",
    "csv": 'Dialogue_ID,Turn,Speaker,Text\n1,10,assistant,No.\n1,1,User,Café?\n1,2,bot,"Yes, 2."\n1,9,user,Sugar?\n',
    "semicolons": "chat_id;role;message\n" + "".join(f"a;{role};{said}\n" for role, said in EXCHANGES),
    "json rows": lines(*({"conversation": 1, "speaker": role, "text": said} for role, said in EXCHANGES)),
}
SAVED_AS = {
    "utf-8": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "old mac, blank lines": lambda text: ("\n" + text + "\n\n").replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_found_from_its_content_however_it_was_saved(kind, saved_as):
    assert spoken(written(SAVED_AS[saved_as](FORMATS[kind]))) == [EXCHANGES]


def test_parquet_lists_folders_and_globs_are_read_and_stray_files_are_not():
    written(lines(MESSAGES), "all/a.jsonl")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([MESSAGES]), "all/b.parquet")
    Path("all/README.md").write_text("These are chats, from a café.\n")
    Path("all/picture.png").write_bytes(b"\x89PNG\x01\x02")
    for paths in (["all"], ["all/a.jsonl", "all/b.parquet"], ["all/[ab].*"]):
        assert spoken(read(*paths)) == [EXCHANGES] * 2


def test_a_persona_distractors_and_the_files_own_split_are_kept():
    dialogue = {
        "personality": ["I ski.", "I cook."],
        "utterances": [{"history": ["__SILENCE__"], "candidates": ["a", "b", "Hi"]}],
    }
    first, second = written(json.dumps({"train": [dialogue], "valid": [dialogue]}))
    (third,) = written("1 your persona: I ski.\n2 your persona: I cook.\n3 __SILENCE__\tHi\t\ta|b|Hi\n")
    assert spoken([first]) == [[("system", "I ski. I cook."), ("assistant", "Hi")]]
    assert first.turns == third.turns
    assert (first.turns[1].distractors, first.is_held_out, second.is_held_out) == (("a", "b"), False, True)


def test_tool_calls_and_results_are_kept_and_a_weight_of_zero_is_context():
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [
        {"role": "assistant", "content": None, "tool_calls": [call], "weight": 0},
        {"role": "tool", "content": "2"},
    ]
    (conversation,) = written(lines({"messages": turns, "tools": [{"name": "add"}]}))
    assert conversation.turns[0].extras["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1}}
    assert [turn.is_context for turn in conversation.turns] == [True, False]
    assert (conversation.turns[1].speaker, conversation.tools) == ("tool", [{"name": "add"}])


def test_columns_and_roles_can_be_named_and_ids_belong_to_their_file():
    table = "season,scene,who,says\n1,1,Agent,Hello\n1,1,Noise,...\n2,1,Caller,Hi\n1,1,Caller,Help\n"
    options = {
        "columns": {"conversation": "season,scene", "speaker": "who", "text": "says"},
        "roles": {"agent": "assistant", "Noise": "drop"},
    }
    written(table, "both/a.csv", **options)
    written(table, "both/b.csv", **options)
    assert spoken(read("both", **options)) == [[("assistant", "Hello"), ("Caller", "Help")], [("Caller", "Hi")]] * 2
    with pytest.raises(sr.DataError, match=r"It has season, scene, who, says. Name it in data.columns.conversation"):
        read("both")


def test_an_irc_log_is_one_conversation_or_with_its_links_several():
    log = "[10:00] <a> sound?\n=== b has joined\n[10:01] <c> wifi?\n[10:01]  * b tries alsa\n[10:02] <a> reboot\n"
    assert [len(each.turns) for each in written(log, "irc/day.raw.txt")] == [4]
    Path("irc/day.annotation.txt").write_text("0 0 -\n1 1 -\n0 3 -\n2 2 -\n2 4 -\n")
    assert spoken(read("irc")) == [[("a", "sound?"), ("b", "/me tries alsa")], [("c", "wifi?"), ("a", "reboot")]]


def test_comments_join_their_posts_and_each_is_learned_once():
    def comment(own, parent, author, body):
        return {"id": own, "parent_id": parent, "author": author, "body": body, "subreddit": "Cooking"}

    written(
        lines({"id": "x", "author": "op", "title": "Salt?", "selftext": "[removed]", "subreddit": "Cooking"}),
        "r/posts.jsonl",
    )
    comments = [
        ("x", "t3_x", "u", "Less &amp; later"),
        ("b", "t1_x", "op", "Thanks"),
        ("c", "t1_x", "v", "[deleted]"),
        ("d", "t1_c", "w", "No"),
    ]
    written(lines(*(comment(*each) for each in comments)), "r/comments.jsonl")
    assert [[text for _, text in turns] for turns in spoken(read("r"))] == [
        ["Salt?", "Less & later", end] for end in ("Thanks", "No")
    ]
    assert learned(read("r", subreddits="r/cooking")) == ["Less & later", "Thanks", "No"]
    assert (learned(read("r", replies="op")), learned(read("r", replies="not_op"))) == (
        ["Thanks"],
        ["Less & later", "No"],
    )
    with pytest.raises(sr.ConfigError, match="Did you mean 'Cooking'"):
        read("r", subreddits="cookin")


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        ('{"messages": [', "it is not JSON"),
        ('{"mesages": []}', '"messages" is missing'),
        ('{"messages": [{"role": "user"}]}', 'a turn of user has no "content"'),
        ('{"messages": [{"role": "coach", "content": "x"}]}', "data.roles.coach=user"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "part of the type 'image'"),
        ("17", "there is a int where an object"),
    ],
)
def test_a_bad_record_is_reported_with_its_line_or_skipped_and_counted(bad, problem):
    with pytest.raises(sr.DataError, match=f"data, line 3: .*{problem}"):
        written(f"{lines(MESSAGES)}\n{bad}\n{lines(MESSAGES)}")
    reader = Reader(options := Data(on_error="skip"))
    assert (spoken(reader.read(find_files([Path("data")], options))), reader.rejects.count) == ([EXCHANGES] * 2, 1)


def test_an_item_of_a_json_list_knows_its_line_and_a_list_that_is_cut_short_is_refused():
    with pytest.raises(sr.DataError, match='line 4: "output" is missing'):
        written('[\n{"instruction": "a",\n "output": "b"},\n{"instruction": "c"}\n]')
    with pytest.raises(sr.DataError, match="line 2 is not valid JSON"):
        written('[\n{"instruction": "a", "output": "b"},')


KEYS = st.sampled_from(
    [
        "messages",
        "role",
        "content",
        "conversations",
        "from",
        "value",
        "instruction",
        "output",
        "history",
        "utterances",
        "personality",
        "candidates",
        "train",
        "parent_id",
        "id",
        "body",
        "tool_calls",
        "function",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers(0, 3) | st.sampled_from(["user", "assistant", "function_call", "", "\ud83d"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@given(
    st.lists(VALUES, max_size=3).map(lambda records: "\n".join(map(json.dumps, records)))
    | st.text("12 \t\n[]{}:<>a,", max_size=30)
)
def test_any_input_gives_conversations_or_a_clear_error(content):
    try:
        conversations = written(content)
    except sr.DataError as error:
        assert "data" in str(error)  # noqa: PT017
    else:
        assert all(turn.text.encode() is not None for each in conversations for turn in each.turns)


@pytest.mark.parametrize(
    ("path", "conversations", "turns"),
    [
        ("personachat/train_self_original_no_cands.txt", 160, 160 + 2 * 1184),
        ("chat/messages.jsonl", 128, 2 * 128 + 25),
        ("chat/alpaca.json", 400, 800),
        ("meld", 114 + 280, 1109 + 2610),
    ],
)
def test_real_files_have_as_many_conversations_and_turns_as_their_sources_say(shared_data, path, conversations, turns):
    found = read(shared_data / path)
    assert (len(found), sum(len(each.turns) for each in found)) == (conversations, turns)


def test_real_comments_are_each_learned_once(shared_data):
    assert len(learned(read(shared_data / "reddit"))) == 2281 - 32

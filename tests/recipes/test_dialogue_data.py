"""`dialogue` trains on what the user wrote, or says what it has changed."""

import json
import re
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import talkers
import torch
import transformers
import trl
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import refuse, succeed

import samerun as sr

TRL_TEMPLATES = Path(trl.__file__).with_name("chat_templates")
CONTENT_ONLY = (TRL_TEMPLATES / "smollm2.jinja").read_text()
QWEN = (TRL_TEMPLATES / "qwen3.jinja").read_text()
MARKS = ["<|im_end|>", "<|im_start|>"]


def user(text, **more):
    return {"role": "user", "content": text, **more}


def bot(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, **arguments):
    return bot(None, tool_calls=[{"type": "function", "function": {"name": name, "arguments": arguments}}])


def chat(*messages, **more):
    return {"messages": list(messages), **more}


TIDES = chat(user("Tide?"), call("high_water", harbour="Brest"), {"role": "tool", "content": "06:10"}, bot("At six."))


def saved(template, folder="base"):
    tokenizer = talkers.tokenizer(template, MARKS)
    talkers.model(num_hidden_layers=1).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return f"model.name={folder}"


def written(*records, name="chats.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records))
    return f"data.train={name}"


def built(*words):
    return talkers.experiment("data.valid_fraction=0", *words)


def shown(experiment):
    return [experiment.parts["_describe"](at) for at in range(len(experiment.train.dataset))]


def targets(experiment):
    return [each.removesuffix("<|im_end|>") for each in re.findall("⟦(.*?)⟧", "".join(shown(experiment)), re.S)]


def told(experiment):
    """Each change as its count and its first place."""
    return {each["what"]: (each["count"], each["first"].rpartition("/")[2]) for each in experiment.changes}


def test_a_tool_call_that_the_template_cannot_show_stops_the_run_and_each_way_out_works():
    words = [saved(CONTENT_ONLY), written(chat(user("Hi"), bot("Ho")), TIDES)]
    message = refuse("train", "dialogue", *words)
    assert "chats.jsonl, line 2: the chat template cannot show tool calls" in message
    assert all(way in message for way in ("model.chat_template", "data.on_unshown=drop", "data.on_error=skip"))
    assert not Path("runs").exists()

    Path("tools.jinja").write_text(QWEN)
    assert '{"harbour": "Brest"}' in targets(built(*words, "model.chat_template=tools.jinja"))[1]
    dropping, skipping = built(*words, "data.on_unshown=drop"), built(*words, "data.on_error=skip")
    assert (targets(dropping), targets(skipping)) == (["Ho", "At six."], ["Ho"])
    assert told(dropping) == {
        "replies not learned, since the chat template cannot show tool calls": (1, "chats.jsonl, line 2"),
        "replies learned without tool calls, which the chat template cannot show": (1, "chats.jsonl, line 2"),
    }
    assert told(skipping) == {
        "records skipped, since the chat template cannot show tool calls": (1, "chats.jsonl, line 2")
    }


@pytest.mark.parametrize(
    ("without", "lost"),
    [("m.role != 'tool'", "tool results"), ("loop.revindex <= 2", "the text of a request")],
)
def test_a_short_part_that_the_template_leaves_out_is_not_mistaken_for_the_same_text_elsewhere(without, lost):
    template = (
        f"{{% for m in messages %}}{{% if {without} %}}<|im_start|>{{{{ m.content }}}}{{{{ m.tool_calls }}}}<|im_end|>"
        "{% endif %}{% endfor %}{{ '<|im_start|>' * add_generation_prompt }}"
    )
    record = chat(user("12 or 13?"), call("pick", among="12 13"), {"role": "tool", "content": "12"}, bot("Done"))
    with pytest.raises(sr.DataError, match=f"cannot show {lost}"):
        built(saved(template), written(record))


def calls(*each, text=None):
    return bot(text, tool_calls=[made["tool_calls"][0] for made in each])


@pytest.mark.parametrize(
    ("template", "reply", "lost"),
    [
        ("smollm2", calls(call("time"), text="Let me check the time."), "tool calls"),
        ("smollm2", calls(call("weather", city="Paris"), text="The weather in the city of Paris."), "tool calls"),
        ("gptoss", calls(call("add", a=1), call("add", a=1)), "tool calls"),
        ("smollm2", bot("It is 4.", thinking="4"), "reasoning"),
    ],
)
def test_a_lost_part_is_found_although_the_reply_has_its_words(template, reply, lost):
    with pytest.raises(sr.DataError, match=f"cannot show {lost}"):
        built(saved((TRL_TEMPLATES / f"{template}.jinja").read_text()), written(chat(user("Hi"), reply)))


def test_the_arguments_of_a_call_are_read_under_each_of_their_names():
    spellings = [{key: {"a": 1}} for key in ("arguments", "parameters", "args")] + [{"arguments": "", "input": 1}]
    records = [chat(user("Sum?"), bot(None, tool_calls=[{"name": "add", **each}])) for each in spellings]
    experiment = built(saved(QWEN), written(*records))
    assert [json.loads(each.split("\n")[1])["arguments"] for each in targets(experiment)] == [{"a": 1}] * 3 + [{}]
    assert told(experiment) == {'tool calls with the field "input", which is not read': (1, "chats.jsonl, line 4")}


@pytest.mark.parametrize("template", ["qwen3_6", "gptoss", "gemma4"])
def test_a_long_run_of_calls_loses_its_oldest_calls_and_keeps_its_request(template):
    steps = [(call("look", page=n), {"role": "tool", "content": f"page {n} " + "z" * 300}) for n in range(4)]
    record = chat(user("Find it"), *(each for step in steps for each in step), bot("Found"))
    model = saved((TRL_TEMPLATES / f"{template}.jinja").read_text())
    experiment = built(model, written(record), "data.max_length=1000")
    last = shown(experiment)[-1]
    assert [text in last for text in ("Find it", "page 0", "page 3", "Found")] == [True, False, True, True]
    assert len(targets(experiment)) == 5


def test_a_reply_may_follow_the_system_prompt_on_a_template_that_needs_a_request():
    record = chat({"role": "system", "content": "Greet"}, bot("Hello"), user("Hi"), bot("Ho"))
    assert targets(built(saved((TRL_TEMPLATES / "qwen3_6.jinja").read_text()), written(record))) == ["Hello", "Ho"]


def test_what_may_be_an_instructions_input_and_chats_without_roles_are_reported():
    model = saved(CONTENT_ONLY)
    experiment = built(model, written({"instruction": "Translate", "source": "Good day", "output": "Bonjour", "id": 1}))
    assert list(told(experiment)) == ['records with the field "source", which is not read']
    written(chat(user("Hi"), bot("Ho")), name="valid.jsonl")
    experiment = built(model, written({"prompt": "a", "completion": "b"}), "data.valid=valid.jsonl")
    assert told(experiment) == {
        "chats that are encoded without roles, like the training data": (1, "valid.jsonl, line 1")
    }


def test_a_prompt_that_the_tokenizer_cannot_spell_is_reported():
    words = [talkers.saved("GPT2"), talkers.saved_bert(), "model.decoder=base"]
    experiment = built(*words, written(chat(user("say red"), bot("red")), chat(user("say mauve"), bot("mauve"))))
    assert told(experiment) == {"examples with text that the tokenizer does not know": (1, "chats.jsonl, line 2")}


def test_another_models_template_brings_its_tokens_and_is_exported():
    saved(QWEN, "lender")
    words = [talkers.saved(), written(TIDES), "model.chat_template=lender", "data.valid_fraction=0", "train.epochs=1"]
    succeed("train", "dialogue", *words, "run_dir=run")
    Path("lender").rename("gone")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    tokens = tokenizer.apply_chat_template([user("Tide?")], add_generation_prompt=True).input_ids
    assert tokenizer.convert_ids_to_tokens(tokens[0]) == "<|im_start|>"
    ends = transformers.GenerationConfig.from_pretrained("run/model").eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends[0]) == "<|im_end|>"
    assert len(talkers.chat("run", "Tide?", "--max-tokens", "1")) >= 1


@pytest.mark.parametrize(
    ("source", "message"),
    [("nowhere.jinja", "no such file"), ("base", "which has none"), ("broken.jinja", "Unexpected end of template")],
)
def test_a_chat_template_that_cannot_be_used_is_refused(source, message):
    Path("broken.jinja").write_text("{% for m in messages %}")
    with pytest.raises(sr.ConfigError, match=message):
        built(talkers.saved(), written(TIDES), f"model.chat_template={source}")


@pytest.mark.parametrize("template", [QWEN, None], ids=["its own", "ours"])
def test_reasoning_is_learned_under_each_of_its_names(template):
    in_parts = bot([{"type": "reasoning", "value": "Six pairs."}, {"type": "text", "value": "Twelve."}])
    replies = [bot("Twelve.", **{name: "Six pairs."}) for name in ("reasoning_content", "thinking", "reasoning")]
    experiment = built(saved(template), written(*(chat(user("Socks?"), each) for each in [*replies, in_parts])))
    (target,) = set(targets(experiment))
    assert re.search(r"<think>\s*Six pairs.\s*</think>\s*Twelve.", target)
    assert not experiment.changes


def test_reasoning_is_not_lost_when_two_replies_are_merged():
    experiment = built(saved(QWEN), written(chat(user("Socks?"), bot("", thinking="Six pairs."), bot("Twelve."))))
    assert targets(experiment) == ["<think>\nSix pairs.\n</think>\n\nTwelve."]
    assert told(experiment) == {"turns merged with the same speaker's turn before them": (1, "chats.jsonl, line 1")}


def test_a_prompt_that_opens_the_thought_is_followed_by_it():
    template = (TRL_TEMPLATES / "deepseek_r1_distill.jinja").read_text()
    replies = ["<think>\nSix pairs.\n</think>Twelve.", "Six pairs.\n</think>Twelve.", "Twelve."]
    experiment = built(saved(template), written(*(chat(user("Socks?"), bot(each)) for each in replies)))
    *thinking, plain = shown(experiment)
    assert all("<think>\n⟦Six pairs.\n</think>Twelve." in each for each in thinking)
    assert ("⟦Twelve." in plain, "<think>" in plain) == (True, False)
    assert list(told(experiment).values()) == [(1, "chats.jsonl, line 3: '<think>\\n'")]


def test_chat_records_keep_their_text_exactly():
    model = saved(CONTENT_ONLY)

    @settings(max_examples=5, deadline=None)
    @given(st.lists(st.text(" \t\r\nax", max_size=6), min_size=4, max_size=4))
    def compare(edges):
        asked, code = f"{edges[0]}Indent{edges[1]}", f"{edges[2]}    return 1\r\n{edges[3]}"
        sharegpt = {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": code}]}
        records = [chat(user(asked), bot(code)), sharegpt, {"instruction": asked, "output": code}]
        files = [written(each, name=f"{at}.jsonl").partition("=")[2] for at, each in enumerate(records)]
        experiment = built(model, f"data.train=[{','.join(files)}]")
        assert targets(experiment) == [code] * 3
        assert all(f"user\n{asked}<|im_end|>" in each for each in shown(experiment))

    compare()


def test_a_template_that_trims_the_text_is_reported():
    template = (TRL_TEMPLATES / "llama3.jinja").read_text()
    experiment = built(saved(template), written(chat(user("Hi"), bot("Ho")), chat(user("Indent"), bot("    pass\n"))))
    what = "texts whose white space or punctuation the chat template changes"
    assert told(experiment) == {what: (1, "chats.jsonl, line 2")}


@pytest.mark.parametrize(
    "mark", [{"train": False}, {"training": "False"}, {"weight": -1}, {"weight": "0"}, {"loss_weight": 0.0}], ids=str
)
def test_a_reply_that_is_marked_as_not_to_be_learned_is_only_context(mark):
    experiment = built(saved(CONTENT_ONLY), written(chat(user("A"), bot("Bad", **mark), user("B"), bot("Good"))))
    assert (targets(experiment), "Bad" in shown(experiment)[0]) == (["Good"], True)
    assert told(experiment)["replies not learned, as their weight or flag asks"] == (1, "chats.jsonl, line 1")


def test_labels_are_honoured_and_weights_that_cannot_be_are_told():
    records = [
        chat(user("A"), bot("Bad"), label=False),
        chat(user("B"), bot("Good"), label=True),
        chat(user("C", weight=1), bot("Faint", weight=0.1)),
    ]
    experiment = built(model := saved(CONTENT_ONLY), written(*records))
    assert (targets(experiment), experiment.data_summary()["train"]["skipped"]) == (["Good", "Faint"], 1)
    assert told(experiment) == {
        "records not learned, as their label or weight asks": (1, "chats.jsonl, line 1"),
        "messages not learned in spite of their weight or flag, since they are no replies": (1, "chats.jsonl, line 3"),
        "weights that are neither 0 nor 1, and are taken as 1": (1, "chats.jsonl, line 3"),
    }
    odd = chat(user("A"), bot("B", weight="heavy", train="", tool_calls="", reasoning={"effort": "low"}))
    assert (targets(experiment := built(model, written(odd))), len(experiment.changes)) == (["B"], 2)
    assert set(told(experiment)) == {
        f'messages with the field "{key}", which is not read' for key in ("weight", "reasoning")
    }


def test_parts_and_weights_as_llama_factory_writes_them_are_read():
    def message(role, text, weight, kind="text"):
        return {"role": role, "content": [{"type": kind, "value": text}], "loss_weight": weight}

    called = json.dumps({"name": "add", "arguments": {"a": 1}})
    said = [("user", "A", 0.0), ("assistant", "Bad", 0.0), ("user", "B", 0.0), ("assistant", called, 1.0, "tool_call")]
    experiment = built(saved(QWEN), written(chat(*(message(*each) for each in said))))
    assert targets(experiment) == [f"<tool_call>\n{called}\n</tool_call>"]


def test_a_records_options_reach_the_template_and_fields_that_nothing_reads_are_reported():
    records = [
        chat(user("A"), bot("B"), id=7, source="forum", chat_template_kwargs={"tone": "dry"}),
        chat(user("A", name="ann"), bot("B", rationale="So."), rejected="C", chat_template_kwargs={"mood": "low"}),
    ]
    experiment = built(saved("{{ tone }}" + CONTENT_ONLY), written(*records))
    assert [each.startswith("dry<|im_start|>") for each in shown(experiment)] == [True, False]
    assert {re.search('"(.*)"', what)[1]: place for what, (_, place) in told(experiment).items()} == dict.fromkeys(
        ("rationale", "rejected", "name", "mood"), "chats.jsonl, line 2"
    )


def test_the_same_records_give_the_same_tokens_in_every_container():
    def tool(name, argument):
        parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    records = [
        TIDES | {"tools": [tool("high_water", "harbour")], "chat_template_kwargs": None},
        chat(user("Sum?"), call("add", terms=[1, 2]), tools=[tool("add", "terms")]),
        chat(user("Hi"), bot("Ho", thinking="Hm."), chat_template_kwargs={"enable_thinking": True}),
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "chats.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(records)).save_to_disk("folder")
    as_json = {
        "messages": datasets.List(datasets.Json()),
        "tools": datasets.Json(),
        "chat_template_kwargs": datasets.Json(),
    }
    datasets.Dataset.from_list(records, features=datasets.Features(as_json)).save_to_disk("untyped")
    model, expected = saved(QWEN), written(*records)
    for source in ("chats.parquet", "folder", "untyped"):
        assert shown(built(model, f"data.train={source}")) == shown(built(model, expected)), source
    mixed = [chat(user("Half?"), call("halve", n=number)) for number in (2.5, 3)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(mixed), "chats.parquet")
    assert list(told(built(model, "data.train=chats.parquet")).values()) == [(1, "chats.parquet, row 2")]


def test_train_inspect_and_the_report_tell_what_was_cut_and_skipped_on_every_start():
    records = [chat(user(f"say {'red ' * 30 * (at % 2)}"), bot("cat " * 30 * (at == 2) + "hat")) for at in range(4)]
    words = ["dialogue", talkers.saved(template=talkers.TEMPLATE), written(*records, chat(user("Hi")))]
    words += ["data.max_length=36", "data.valid_fraction=0", "train.epochs=1"]
    lines = [
        "Prompts that lose their start to data.max_length=36: 2 (first: chats.jsonl, line 2)",
        "Replies that lose their end to data.max_length=36: 1 (chats.jsonl, line 3)",
        "Conversations skipped, since they have no reply to learn: 1 (chats.jsonl, line 5)",
    ]
    inspected = succeed("inspect", *words, "--example", 2).out
    assert inspected.count("⟦") == 1
    assert "⟦ cat cat" in inspected
    size = re.search(r"4 examples, \d+ target tokens, 1 skipped", inspected)[0]
    trained = succeed("train", *words, "run_dir=run").err  # from the cache
    for text in (inspected, trained, Path("run/train.log").read_text(), Path("run/report.html").read_text()):
        assert all(line in text for line in (size, *lines))
    Path("chats.jsonl").rename("moved.jsonl")
    changed = succeed("inspect", *words, "data.train=moved.jsonl", "--json").json()["train"]["changes"]
    assert {each["first"].rpartition("/")[2][:11] for each in changed} == {"moved.jsonl"}
    assert "numbered from 0 to 3" in refuse("inspect", *words, "data.train=moved.jsonl", "--example", 4)


def test_an_encoder_decoder_learns_single_exchanges_as_its_tokenizer_writes_them():
    model, data = talkers.saved("T5"), written({"input": "say red", "output": "red cat"})
    tokenizer, experiment = transformers.AutoTokenizer.from_pretrained("base"), built(model, data)
    example = experiment.train.dataset[0]
    start = example.is_target.index(True)
    assert example.tokens[:start] == tokenizer("say red").input_ids
    assert tokenizer.decode(example.tokens[start:]) == "red cat</s>"
    assert experiment.parts["model"].get_input_embeddings().num_embeddings == len(tokenizer)
    assert "<|user|>" in shown(built(model, data, "data.use_chat_template=true"))[0]


def test_a_model_without_a_template_learns_single_exchanges_without_roles_and_its_export_can_learn_chats():
    data = written(*({"instruction": f"say {each}", "output": each} for each in talkers.COLOURS))
    words = [talkers.saved(), data, "data.valid_fraction=0", "train.lr=0.01", "train.epochs=60"]
    assert shown(built(*words))[0] == "<s>say red\n⟦red</s>⟧"
    succeed("train", "dialogue", *words, "run_dir=run")
    assert talkers.chat("run", "say blue\nsay pink", "--temperature", "0") == ["blue", "pink"]
    assert talkers.plain_reply("run/model", "say green") == "green</s>"
    assert "<|user|> again" in shown(built("model.name=run/model", talkers.echoes()))[0]
    assert "samerun generate run --data" in refuse("predict", "run", "--data", "chats.jsonl", "--out", "out.csv")
    assert len(talkers.chat("run", "say red", "--recipe", "dialogue", "--temperature", "0")) == 1


def test_single_exchanges_keep_the_roles_of_the_run_that_they_start_from():
    model = talkers.saved()
    succeed("train", "dialogue", model, talkers.echoes(), "train.steps=1", "run_dir=first")
    words = [model, written({"question": "say red", "answer": "red"}), "data.valid_fraction=0", "train.steps=1"]
    succeed("train", "dialogue", *words, "run_dir=second", "--init-from", "first")


@pytest.mark.parametrize("form", ["plain", "chat"])
def test_prompts_and_completions_get_the_tokens_and_targets_that_trl_gives_them(form):
    pairs = [("say red", " cat"), ("say re", "d hat\n"), ("say ", "blue</s>")]
    earlier = [user("Hi"), bot("Ho")]
    records = [
        {"prompt": a, "completion": b} if form == "plain" else {"prompt": [*earlier, user(a)], "completion": [bot(b)]}
        for a, b in pairs
    ]
    ours = built(saved(CONTENT_ONLY), written(*records)).train.dataset
    options = trl.SFTConfig("trl", use_cpu=True, bf16=False, report_to=[])
    with torch.random.fork_rng():
        theirs = trl.SFTTrainer("base", options, train_dataset=datasets.Dataset.from_list(records)).train_dataset
    for at, expected in enumerate(theirs):
        end = len(expected["input_ids"]) - (form == "chat")  # TRL also learns the line break after the end of a turn
        assert ours[at].tokens == expected["input_ids"][:end]
        assert ours[at].is_target == [label != -100 for label in expected["labels"][:end]]


def test_a_spreadsheet_of_requests_and_replies_is_read():
    Path("pairs.csv").write_text('Instruction,Input,Output,Grade\nAdd,"1, 2",3,A\nGreet,,Hi,B\n')
    experiment = built(saved(CONTENT_ONLY), "data.train=pairs.csv")
    assert (targets(experiment), "Add\n\n1, 2" in shown(experiment)[0]) == (["3", "Hi"], True)
    assert told(experiment) == {'records with the field "grade", which is not read': (2, "pairs.csv, line 2")}
    Path("pairs.tsv").write_text('prompt\tcompletion\nHi\t"Ho, ""you"""\nQuote\t"To be" he said\n')
    experiment = built("model.name=base", "data.train=pairs.tsv", "data.format=completions")
    assert targets(experiment) == ['Ho, "you"', "To be he said"]
    assert told(experiment) == {"cells that open with a quotation, whose quotes are removed": (1, "pairs.tsv, line 3")}


def test_a_speaker_is_one_person_in_any_case_and_monologues_are_counted():
    rows = ["1,Ross,Hi", "1,ROSS,there", "1,Joey,Hey", "2,Ross,Hm", "2,Ross,So", "3,Joey,Yo", "3,Ross,Oh"]
    Path("turns.csv").write_text("\n".join(["dialogue,speaker,text", *rows]))
    experiment = built(saved(CONTENT_ONLY), "data.train=turns.csv")
    assert (targets(experiment), experiment.data_summary()["train"]["skipped"]) == (["Hey", "Oh"], 1)
    assert told(experiment) == {
        "turns given to a speaker whose name differs only in case": (1, "turns.csv, line 2: Ross"),
        "turns merged with the same speaker's turn before them": (2, "turns.csv, line 2"),
        "conversations skipped, since they have no reply to learn": (1, "turns.csv, line 5"),
    }

"""Whole runs of the dialogue recipe."""

import json
import math
import shutil
from pathlib import Path

import pytest
import talkers
import torch
import torch.nn.functional as F
import toys
import transformers
from processes import refuse, succeed
from talkers import chat, experiment

from samerun.recipes.dialogue.replies import word_f1


@pytest.mark.parametrize("kind", [pytest.param("GPT2", marks=pytest.mark.long), "Llama"])
def test_it_learns_to_reply_and_to_stop_in_chat_and_in_plain_transformers(kind):
    words = [talkers.saved(kind), talkers.echoes(), "data.valid=chats.jsonl", "train.lr=0.005", "train.epochs=150"]
    outcome = succeed(
        "train", "dialogue", *words, "run_dir=run", "train.evaluate_every=50%", "train.evaluate_first=true"
    )
    assert "samerun chat run" in outcome.out
    losses, perplexities = toys.curve("run", "valid/loss"), toys.curve("run", "valid/perplexity")
    assert perplexities == pytest.approx(list(map(math.exp, losses)))
    assert perplexities[-1] < 1.2
    assert toys.curve("run", "samples/0")[-1] == (
        "── Prompt ──\nuser: say red cat\n\n── Reply ──\nred cat\n\n── Reference ──\nred cat"
    )
    assert chat("run", "say blue hat\n\nagain\n", "--temperature", "0") == ["blue hat", "blue"]
    assert succeed("evaluate", "run", "--json").json()["loss"] == pytest.approx(min(losses))

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "say pink cup"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0]).endswith("<|assistant|> pink cup</s>")
    assert len(tokenizer) == model.get_input_embeddings().num_embeddings
    assert (model.get_output_embeddings().weight is model.get_input_embeddings().weight) == (kind == "GPT2")


def test_double_heads_learn_to_pick_the_true_reply_and_a_seed_repeats_a_chat():
    words = [talkers.saved(), talkers.echoes(), "data.valid=chats.jsonl", "data.candidates=4", "train.lr=0.01"]
    succeed(
        "train",
        "dialogue",
        *words,
        "train.epochs=12",
        "run_dir=run",
        "train.evaluate_every=50%",
        "checkpoints.best=hits_at_1",
    )
    hits = toys.curve("run", "valid/hits_at_1")
    assert max(hits) > 0.45
    assert succeed("evaluate", "run", "--json").json()["hits_at_1"] == max(hits)
    again = experiment("model.name=run/model", "data.train=chats.jsonl", "data.candidates=2").parts["model"]
    assert again.choice_head.weight.equal(toys.weights("run")["choice_head.weight"])
    hot = ["--temperature", "5", "--max-tokens", "6", "--persona", "be odd"]
    assert chat("run", "hi", *hot, "--seed", "1") == chat("run", "hi", *hot, "--seed", "1") != chat("run", "hi", *hot)


def test_a_killed_run_ends_bit_identical_and_two_processes_agree_to_rounding(monkeypatch):
    model = talkers.saved("GPT2", resid_pdrop=0.1)
    words = [
        "train",
        "dialogue",
        model,
        talkers.echoes(),
        "data.candidates=2",
        "checkpoints.every=3",
        "runtime.micro_batch_size=3",
    ]
    words += ["optimizer.name=sgd", "train.lr=0.1"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 8)
    for shard in ("false", "true"):
        succeed(*words, f"run_dir={shard}", f"runtime.shard={shard}", "--procs", 2)
        torch.testing.assert_close(toys.weights(shard), toys.weights("whole"), rtol=0, atol=1e-6)


def test_a_llama_trains_tensor_parallel():
    words = [
        "train",
        "dialogue",
        talkers.saved(),
        talkers.echoes(),
        "optimizer.name=sgd",
        "train.lr=0.1",
        "train.epochs=1",
    ]
    succeed(*words, "run_dir=one")
    succeed(*words, "run_dir=two", "runtime.tensor_parallel=2", "--procs", 2)
    torch.testing.assert_close(toys.weights("two"), toys.weights("one"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["T5", pytest.param("BERT and GPT-2", marks=pytest.mark.long)])
def test_an_encoder_decoder_learns_to_reply_and_opens_without_the_models_that_it_started_from(kind):
    model = (
        [talkers.saved("T5")] if kind == "T5" else [talkers.saved("GPT2"), talkers.saved_bert(), "model.decoder=base"]
    )
    words = [*model, talkers.echoes(), "data.valid=chats.jsonl", "train.lr=0.005", "train.epochs=60"]
    assert "⟦red cat</s>⟧" in succeed("inspect", "dialogue", *words).out
    succeed("train", "dialogue", *words, "run_dir=run", "train.evaluate_every=100%", "train.batch_size=16")
    for folder in ("base", "bert"):
        shutil.rmtree(folder, ignore_errors=True)
    assert chat("run", "say blue hat\nagain\n", "--temperature", "0") == ["blue hat", "blue"]
    scores = succeed("evaluate", "run", "--json").json()
    assert scores["perplexity"] == pytest.approx(toys.curve("run", "valid/perplexity")[-1])
    succeed("export", "run", "--out", "out")
    for folder in ("run/model", "out"):
        assert talkers.plain_reply(folder, "say pink cup", transformers.AutoModelForSeq2SeqLM) == "pink cup</s>"


def test_generated_replies_have_the_stated_limit_and_those_that_reach_it_are_counted():
    replies = {"short": "abcde", "long": "".join(map(chr, range(48, 108)))}  # about a token for each character
    chats = ([{"role": "user", "content": said}, {"role": "assistant", "content": r}] for said, r in replies.items())
    Path("two.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
    words = [talkers.saved(), "data.train=two.jsonl", "data.valid=two.jsonl", "data.word_f1=true", "train.lr=0.01"]
    succeed("train", "dialogue", *words, "train.epochs=100", "train.evaluate_every=100%", "run_dir=run")
    assert [toys.curve("run", f"valid/{name}") for name in ("word_f1", "cut_off_replies")] == [[1], [0]]
    assert f"── Reply ──\n{replies['long']}\n" in toys.curve("run", "samples/1")[-1]
    limited = succeed("evaluate", "run", "data.max_reply_tokens=20", "--json").json()
    assert limited["cut_off_replies"] == 1
    assert 0.5 <= limited["word_f1"] < 1


def test_word_f1_counts_words_without_case_punctuation_or_articles():
    assert word_f1("The cat, the CAT sat!", "a cat sat on mats") == pytest.approx(2 * (2 / 3 * 2 / 4) / (2 / 3 + 2 / 4))
    assert word_f1("", "") == word_f1("dog", "cat") == 0


def test_chat_replies_as_the_chosen_speaker():
    turns = [(at, who, said) for at, name in enumerate(["Ann", "Bo"] * 2) for who, said in (("Cy", "hi"), (name, name))]
    Path("turns.csv").write_text("dialogue,speaker,text\n" + "".join(f"{a},{b},{c}\n" for a, b, c in turns))
    words = [talkers.saved(), "data.train=turns.csv", "data.reply_as=[Ann,Bo]", "data.valid_fraction=0"]
    succeed("train", "dialogue", *words, "train.lr=0.005", "train.epochs=150", "run_dir=run")
    assert [chat("run", "hi", "--temperature", "0", *flag) for flag in ([], ["--speaker", "bo"])] == [["Ann"], ["Bo"]]
    assert "not learned to reply as Cy. It knows Ann, Bo" in refuse("chat", "run", "--speaker", "Cy")


def test_workers_make_the_same_tokens_and_the_same_run(monkeypatch):
    words = ["train", "dialogue", talkers.saved(), talkers.echoes(), "data.candidates=2", "train.epochs=1"]
    for workers in (0, 2):
        monkeypatch.setenv("SAMERUN_CACHE", f"cache{workers}")
        assert "Tokenising" in succeed(*words, f"runtime.workers={workers}", f"run_dir=run{workers}").err
    toys.assert_same_run("run2", "run0")


def test_the_split_keeps_conversations_whole_and_distractors_come_from_others():
    built = experiment(talkers.saved(), talkers.echoes(), "data.candidates=3", "data.valid_fraction=0.25")
    summary = built.parts["summary"]
    assert [summary[part]["conversations"] for part in ("train", "valid")] == [18, 6]
    assert [len(built.train.dataset), len(built.valid.dataset)] == [36, 12]
    first = built.train.dataset[0]
    assert len(first.distractors) == 2
    drawn = [built.train.dataset[at] for at in range(36)]  # many conversations end in the same reply
    assert not any(each.tokens[each.replies()[0]] in each.distractors for each in drawn)


def test_a_table_of_roles_gets_no_speaker_tokens_and_odd_text_is_counted(caplog):
    Path("turns.csv").write_text("dialogue,role,text\n1,user,hi </s>\n1,assistant,ho\n")
    built = experiment(talkers.saved(), "data.train=turns.csv", "data.valid_fraction=0", "data.roles.usr=user")
    assert built.parts["preprocessing"]["tags_speakers"] is False
    assert [(each["what"][:32], each["count"]) for each in built.changes] == [("turns that spell a special token", 1)]
    assert "names usr, who never speaks. Did you mean 'user'?" in caplog.text


def test_tokens_are_made_once_for_each_content_and_again_if_the_cache_is_damaged():
    words = ["inspect", "dialogue", talkers.saved(), talkers.echoes()]
    first = succeed(*words)
    assert "</s>⟧<|user|> again</s><|assistant|>⟦ red</s>⟧" in first.out
    Path("copy.jsonl").write_bytes(Path("chats.jsonl").read_bytes())
    Path("windows.jsonl").write_bytes(Path("chats.jsonl").read_text().replace("\n", "\r\n").encode("utf-16"))
    copy, windows = (succeed(*words, f"data.train={name}.jsonl") for name in ("copy", "windows"))
    assert ["Tokenising" in outcome.err for outcome in (first, copy, windows)] == [True, False, True]
    assert first.out == copy.out == windows.out  # also the run folder
    for file in Path(".cache").glob("tokens/*/tokens"):
        file.write_bytes(file.read_bytes()[::-1])
    assert succeed(*words).out == first.out
    facts = succeed(*words, "--json", "data.max_length=12").json()["train"]
    assert facts.keys() >= {"examples", "skipped", "conversations", "tokens", "target_tokens"}
    assert 0 < facts["truncated"] <= facts["examples"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.roles.assistant=user"], "There is no reply to learn in chats.jsonl, read as messages"),
        (["data.max_length=5000"], "the model has only 1024 positions"),
        (["model.name=./nowhere"], "Cannot load model.name=./nowhere"),
        (["data.reply_as=[assistant,Rachell]"], "names Rachell, who never speaks"),
        (["model.dtype=bfloat16"], "runtime.mixed_precision=bf16"),
        (["model.name=bert"], "give it a decoder"),
        (["model.name=bert", "model.decoder=base"], "cannot attend to an encoder"),
        (["model.lora.alpha=3"], "model.lora.rank=8"),
        (["model.lora.rank=2", "model.lora.targets=[q_proj,vproj]"], "names vproj, and the model has no such layer"),
        (["data.train=chat.jsonl"], "Did you mean"),
        (["data.valid_fraction=0.01", "data.candidates=2"], "no other to draw distractors from"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, message):
    talkers.saved_bert()
    assert message in refuse("train", "dialogue", talkers.saved(), talkers.echoes(), *words)


def test_the_demos_data_needs_no_file():
    summary = experiment(talkers.saved()).parts["summary"]
    assert summary["train"]["conversations"] + summary["valid"]["conversations"] == 200


@pytest.mark.parametrize(
    "path",
    [
        "personachat/original_candidates.json",
        "personachat/train_self_original.txt",
        "chat",
        "dailydialog",
        "meld",
        "ubuntu_irc",
        "reddit",
    ],
)
@pytest.mark.long
def test_every_real_data_set_trains(shared_data, path):
    brief = {"reddit": ["data.replies=op"], "meld": ["data.reply_as=Ross"]}.get(path, [])
    succeed(
        "train",
        "dialogue",
        talkers.saved(),
        f"data.train={shared_data / path}",
        "data.max_length=256",
        *brief,
        "--debug",
    )


def test_speaker_tokens_leave_a_pretrained_models_loss_as_it_was():
    try:
        stock = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the model hub is out of reach")
    Path("turns.csv").write_text("dialogue,speaker,text\n1,A,Hi\n1,B,Hello\n2,A,Bye\n2,B,So long\n")
    ours = experiment("data.train=turns.csv").parts["model"]
    tokens = tokenizer(
        "The quick brown fox jumps over the lazy dog, and then it runs home.", return_tensors="pt"
    ).input_ids
    assert ours.get_input_embeddings().num_embeddings == len(tokenizer) + 13
    losses = [F.cross_entropy(model(tokens).logits[0, :-1], tokens[0, 1:]).item() for model in (stock, ours)]
    assert losses[1] == pytest.approx(losses[0], abs=1e-3)
    assert json.loads(ours.generation_config.to_json_string())["eos_token_id"] == [tokenizer.eos_token_id]

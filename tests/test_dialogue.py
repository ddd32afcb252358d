"""The dialogue recipe: its fast path beside the stock models, and whole runs."""

import io
import json
import math
import sys
from pathlib import Path

import pytest
import talkers
import torch
import torch.nn.functional as F
import toys
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import KILLED, command, forked, kill_self, refuse, succeed

from samerun.cli.main import main
from samerun.recipes.dialogue import packing, step
from samerun.recipes.dialogue.encoder import Example
from samerun.recipes.experiment import Experiment
from samerun.recipes.loading import load_config
from samerun.training.recorder import Recorder

TOKENS = st.lists(st.integers(0, 99), min_size=1, max_size=9)
EXAMPLES = st.builds(
    lambda prompt, reply, others: Example(prompt + reply, [False] * len(prompt) + [True] * len(reply), others),
    TOKENS,
    TOKENS,
    st.lists(TOKENS, min_size=1, max_size=3),
)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


def stock_losses(model, examples):
    """Each candidate with its whole context, padded, through the model's own forward pass and loss."""
    prompts = [each.tokens[: each.is_target.index(True)] for each in examples]
    groups = [
        [each.tokens, *(prompt + other for other in each.distractors)]
        for each, prompt in zip(examples, prompts, strict=True)
    ]
    rows = [row for group in groups for row in group]
    width = max(map(len, rows))
    tokens, labels = torch.ones(len(rows), width, dtype=torch.long), torch.full((len(rows), width), -100)
    lengths, firsts = torch.tensor(list(map(len, rows))), torch.tensor([0, *map(len, groups)]).cumsum(0)
    for at, row in enumerate(rows):
        tokens[at, : len(row)] = torch.tensor(row)
    for at, each in zip(firsts, examples, strict=False):
        labels[at, : len(each.tokens)] = torch.tensor(each.tokens).masked_fill(~torch.tensor(each.is_target), -100)
    output = model(
        tokens, attention_mask=torch.arange(width) < lengths[:, None], labels=labels, output_hidden_states=True
    )
    scores = model.choice_head(output.hidden_states[-1][range(len(rows)), lengths - 1]).squeeze(1)
    return output.loss, torch.stack([-each.log_softmax(0)[0] for each in scores.split(list(map(len, groups)))]).mean()


@pytest.mark.parametrize("is_fast", [True, False], ids=["fast", "plain"])
@pytest.mark.parametrize(
    ("kind", "attention"), [("GPT2", "sdpa"), ("GPT2", "eager"), ("Llama", "sdpa"), ("Llama", "eager")]
)
@settings(max_examples=8)
@given(examples=st.lists(EXAMPLES, min_size=1, max_size=4))
def test_losses_and_gradients_are_those_of_the_stock_model(kind, attention, is_fast, examples, monkeypatch):
    monkeypatch.setattr(packing, "ROW_LENGTH", 40)
    monkeypatch.setattr(step, "TARGETS_AT_ONCE", 6)
    model = talkers.model(kind, attn_implementation=attention, initializer_range=0.2)
    model.choice_head = torch.nn.Linear(32, 1)
    batch = packing.collate(examples, is_packed=is_fast)
    terms, (language, choice) = step.Step(is_fast, 2.0, 0.5)(model, batch)["loss"], stock_losses(model, examples)
    torch.testing.assert_close(terms, {"language": 2 * language, "choice": 0.5 * choice})
    torch.testing.assert_close(
        gradients(model, sum(terms.values())), gradients(model, 2 * language + 0.5 * choice), rtol=1e-4, atol=1e-5
    )
    if is_fast:  # no padding, and no context twice
        assert sum(len(row.tokens) for row in batch.rows) == sum(
            len(e.tokens) + sum(map(len, e.distractors)) for e in examples
        )


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("GPT2", {}, None),
        ("Qwen3", {}, None),
        ("Mistral", {"sliding_window": 4096}, None),
        ("Mistral", {"sliding_window": 16}, "sliding window"),
        ("Gemma2", {}, "capped or scaled"),
        ("Cohere", {}, "capped or scaled"),
        ("Bloom", {}, "mask|another result"),
        ("Mamba", {}, "mask|another result"),
    ],
)
def test_a_model_for_which_the_shortcut_would_be_wrong_is_found_out(kind, options, reason):
    found = step.why_not_fast(talkers.model(kind, **options).eval(), 100)
    assert found is None if reason is None else any(word in found for word in reason.split("|"))


def chat(run, lines, *words):
    def talk():
        sys.stdin, sys.argv = io.TextIOWrapper(io.BytesIO(lines.encode())), ["samerun", "chat", run, *words]
        main()

    outcome = forked(talk)
    assert outcome.code == 0, outcome.err
    return outcome.out.splitlines()


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_it_learns_to_reply_and_to_stop_in_chat_and_in_plain_transformers(kind):
    words = [talkers.saved(kind), talkers.echoes(), "data.valid=chats.jsonl", "train.lr=0.005", "train.epochs=150"]
    outcome = succeed(
        "train", "dialogue", *words, "run_dir=run", "train.evaluate_every=50%", "train.evaluate_first=true"
    )
    assert "samerun chat run" in outcome.out
    losses, perplexities = toys.curve("run", "valid/loss"), toys.curve("run", "valid/perplexity")
    assert perplexities == pytest.approx(list(map(math.exp, losses)))
    assert perplexities[-1] < 1.2
    assert toys.curve("run", "samples/0")[-1] == "<s><|user|> say red cat</s><|assistant|> red cat</s>"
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
    succeed(*words, "run_dir=whole")
    with monkeypatch.context() as patch:
        log = Recorder.log
        patch.setattr(Recorder, "log", lambda self, line: kill_self() if line["step"] == 8 else log(self, line))
        assert command(*words, "run_dir=cut").code == KILLED
    succeed(*words, "run_dir=cut")
    toys.assert_same_run("cut", "whole")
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


def experiment(*words):
    return Experiment(*load_config("dialogue", words))


def test_the_split_keeps_conversations_whole_and_distractors_come_from_others():
    built = experiment(talkers.saved(), talkers.echoes(), "data.candidates=3", "data.valid_fraction=0.25")
    summary = built.parts["summary"]
    assert [summary[part]["conversations"] for part in ("train", "valid")] == [18, 6]
    assert [len(built.train.dataset), len(built.valid.dataset)] == [36, 12]
    first = built.train.dataset[0]
    assert len(first.distractors) == 2
    assert first.tokens[first.is_target.index(True) :] not in first.distractors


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
        (["data.train=chat.jsonl"], "Did you mean"),
        (["data.valid_fraction=0.01", "data.candidates=2"], "no other to draw distractors from"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(words, message):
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

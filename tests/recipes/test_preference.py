"""The preference recipe, beside TRL and on every layout."""

import shutil
from pathlib import Path

import datasets
import post_training
import pytest
import talkers
import torch
import torch.nn.functional as F
import toys
import transformers
import trl
from post_training import SGD, assistant, labelled, pairs, user, write
from processes import refuse, succeed

import samerun as sr
from samerun.modeling import loss
from samerun.recipes.preference import reference
from samerun.tracking.folder import RunFolder

WHOLE = [*SGD, "train.batch_size=6", "train.steps=3", "data.valid_fraction=0", "runtime.micro_batch_size=4"]
LOSSES = ["dpo", "ipo", "simpo", "kto", "reward"]


def base(kind="Llama", **options):
    return talkers.saved(kind, template=talkers.TEMPLATE, **options)


def data_for(name, count=12):
    return write((labelled if name == "kto" else pairs)(count))


def trained_here(*words):
    """Also the weights before training."""
    experiment = talkers.experiment(*words, recipe="preference")
    start = {name: each.clone() for name, each in experiment.parts["model"].state_dict().items()}
    trainer = experiment.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False)
    return trainer.model.state_dict(), start


def plain(records):
    """Texts in the place of messages."""
    return [
        {
            key: " " * (key != "prompt") + value[-1]["content"] if key != "label" else value
            for key, value in each.items()
        }
        for each in records
    ]


@pytest.mark.parametrize(
    ("name", "kind", "form"),
    [
        ("dpo", "Llama", list),
        ("dpo", "GPT2", plain),
        ("dpo", "Gemma2", list),  # which caps its logits, so that each sequence runs by itself
        ("ipo", "Llama", list),
        ("kto", "Llama", list),
        ("reward", "Llama", list),
        ("reward", "GPT2", plain),
    ],
)
def test_the_losses_and_the_updates_are_those_of_trl(name, kind, form, monkeypatch):
    monkeypatch.setitem(loss.TARGETS_AT_ONCE, "cpu", 16)
    records, lr = form((labelled if name == "kto" else pairs)(6)), 0.002 if name == "ipo" else 0.1
    ours, start = trained_here(base(kind), write(records), *WHOLE, f"method.loss={name}", f"train.lr={lr}")

    trainer, options, more = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig, {}),
        "ipo": (trl.DPOTrainer, trl.DPOConfig, {"loss_type": "ipo"}),
        "kto": (trl.KTOTrainer, trl.KTOConfig, {}),
        "reward": (trl.RewardTrainer, trl.RewardConfig, {}),
    }[name]
    theirs = trainer(
        "base",
        args=post_training.trl_options(options, 6, 3, lr, **more),
        train_dataset=datasets.Dataset.from_list(records),
    )
    theirs.model.load_state_dict(start)  # a reward model's last layer is random
    theirs.train()
    assert toys.curve("run", "train/loss") == pytest.approx(post_training.logged_by(theirs, "loss"), rel=1e-4)
    post_training.assert_same_change(ours, theirs.model.state_dict(), start)
    if name == "dpo":
        margins = post_training.logged_by(theirs, "rewards/margins")
        assert toys.curve("run", "train/margin") == pytest.approx(margins, abs=1e-4)
    if name == "kto":
        assert max(post_training.logged_by(theirs, "kl")) > 0.01  # or it would not matter where that is taken


def test_simpo_is_that_of_a_hand_written_loop():
    ours, start = trained_here(base(), write(pairs(6)), *WHOLE, "method.loss=simpo", "train.lr=0.1")
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained("base"), talkers.tokenizer(talkers.TEMPLATE)

    def mean_log_probability(prompt, reply):
        tokens = tokenizer.apply_chat_template(prompt + reply, return_tensors="pt").input_ids
        labels = tokens.clone()
        labels[:, : len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids)] = -100
        return -model(tokens, labels=labels).loss

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for _ in range(3):
        sides = [
            [mean_log_probability(each["prompt"], each[key]) for each in pairs(6)] for key in ("chosen", "rejected")
        ]
        losses.append(-F.logsigmoid(2 * (torch.stack(sides[0]) - torch.stack(sides[1])) - 0.5).mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert toys.curve("run", "train/loss") == pytest.approx([each.item() for each in losses], rel=1e-4)
    post_training.assert_same_change(ours, model.state_dict(), start)


@pytest.mark.parametrize(
    "name", ["kto", *(pytest.param(name, marks=pytest.mark.long) for name in LOSSES if name != "kto")]
)
def test_a_kill_changes_no_bit_and_another_layout_only_the_rounding(name, monkeypatch):
    words = ["train", "preference", base(), data_for(name, 20), *SGD, f"method.loss={name}", "train.batch_size=5"]
    words += ["train.epochs=2", f"train.lr={0.002 if name == 'ipo' else 0.05}", "checkpoints.every=2"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 6)
    succeed(*words, "run_dir=split", "runtime.micro_batch_size=2", "--procs", 2)
    post_training.assert_same_to_rounding("split", "whole")
    found = succeed("evaluate", "whole", "--weights", "final", "--json").json()
    assert found == pytest.approx(
        {key: toys.curve("whole", f"valid/{key}")[-1] for key in ("loss", "accuracy", "margin")}, abs=1e-5
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["kto", "reward"])
def test_with_lora_every_command_and_layout_works(name):
    words = ["preference", base(), data_for(name, 40), f"method.loss={name}", "model.lora.rank=4", *SGD, "train.lr=0.3"]
    assert "⟦" in succeed("inspect", *words).out
    if name == "kto":  # whose update has the most parts
        succeed("check", *words, "--steps", 2)
    succeed("train", *words, "run_dir=run")
    for layout in ("runtime.shard=true", "runtime.tensor_parallel=2"):
        succeed("train", *words, "run_dir=split", layout, "runtime.recompute=true", "--procs", 2, "--fresh")
        post_training.assert_same_to_rounding("split", "run")
    assert succeed("evaluate", "run", "--json").json()["loss"] == pytest.approx(toys.curve("run", "valid/loss")[-1])
    assert succeed("replay", "run", "--step", 2, "--json").json()["matches"] == "exactly"
    succeed("export", "run", "--out", "out")
    assert "valid/accuracy" in Path("run/report.html").read_text()
    if name == "reward":
        assert "writes no text" in refuse("chat", "run")
        assert "scores text" in refuse("chat", "out")
    else:
        greedy = ["--temperature", "0", "--max-tokens", "5"]
        assert talkers.chat("run", "say red\n", *greedy) == talkers.chat("out", "say red\n", *greedy)


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=4"]], ids=["whole", "lora"])
def test_an_exported_reward_model_scores_in_transformers_as_it_did_in_training(lora):
    talkers.saved(
        template=talkers.TEMPLATE.replace("</s>", "</s>\n\n")
    )  # text after the last end token, as SmolLM2 has
    words = ["model.name=base", write(pairs(40)), "data.valid=data.jsonl", "method.loss=reward", "train.lr=0.01", *lora]
    trained_here(*words, "train.epochs=3")
    succeed("export", "run", "--out", "out", "--weights", "final")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    chats = [each["prompt"] + each[key] for each in pairs(40) for key in ("chosen", "rejected")]
    scores = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits.view(-1, 2)
    assert toys.curve("run", "valid/margin")[-1] == pytest.approx((scores[:, 0] - scores[:, 1]).mean().item(), rel=1e-4)
    assert toys.curve("run", "valid/accuracy")[-1] == 1


def test_the_reference_scores_each_sample_once_and_only_if_the_run_comes_to_it(monkeypatch):
    scored, compute = [], reference.Reference._computed
    monkeypatch.setattr(reference.Reference, "_computed", lambda *args: scored.append(len(args[3])) or compute(*args))
    words = [base(), write(pairs(20)), *SGD, "train.lr=0.1", "train.batch_size=4", "data.valid_fraction=0"]

    def train(run, steps):
        experiment = talkers.experiment(*words, f"train.steps={steps}", recipe="preference")
        experiment.fit(RunFolder(run), resume_from=None, accept_changes=True, debug=False)

    train("longer", 2)
    train("longer", 12)  # the trained model cannot score the rest, so the reference is loaded again
    train("whole", 12)
    assert scored == [8, 12, 20]
    torch.testing.assert_close(toys.weights("longer"), toys.weights("whole"), rtol=0, atol=1e-5)


def test_evaluating_against_a_reference_that_has_changed_is_refused():
    trained_here(base(), write(pairs()), "train.steps=1")
    base(initializer_range=0.1)
    assert "whose weights have changed" in refuse("evaluate", "run")


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=4"]], ids=["whole", "lora"])
def test_a_dialogue_run_is_the_start_and_the_reference_and_brings_its_template(lora):
    tuned = talkers.experiment(
        talkers.saved(template=talkers.TEMPLATE if lora else None),
        talkers.echoes(),
        "train.steps=2",
        "train.lr=0.01",
        *lora,
    )
    model = tuned.fit(RunFolder("tuned"), resume_from=None, accept_changes=False, debug=False).model.eval()
    tokens = torch.arange(3, 12)[None]
    for start in ("model.name=tuned", "train.init_from=tuned"):
        experiment = talkers.experiment(start, write(plain(pairs())), "train.steps=1", recipe="preference")
        torch.testing.assert_close(experiment.parts["model"](tokens).logits, model(tokens).logits)
        assert ("user:" if lora else "<|user|>") in experiment.parts["_describe"](0)
        experiment.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False)
        assert toys.curve("run", "train/margin") == pytest.approx([0], abs=1e-5)
        shutil.rmtree("run")


@pytest.mark.parametrize(("name", "auto"), [("dpo", "CausalLM"), ("reward", "SequenceClassification")])
def test_adapters_on_top_of_a_lora_run_leave_a_model_that_transformers_loads(name, auto):
    words = [base(), talkers.echoes(), "train.steps=2", "train.lr=0.05", "model.lora.rank=2"]
    talkers.experiment(*words).fit(RunFolder("tuned"), resume_from=None, accept_changes=False, debug=False)
    second = talkers.experiment(
        "model.name=tuned", write(pairs()), *words[2:], f"method.loss={name}", recipe="preference"
    )
    model = second.fit(RunFolder("run"), resume_from=None, accept_changes=False, debug=False).model.eval()
    loaded, tokens = getattr(transformers, f"AutoModelFor{auto}").from_pretrained("run/model"), torch.arange(3, 9)[None]
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)


def test_the_same_command_goes_on_with_its_run_although_that_has_become_runs_latest():
    succeed("train", "dialogue", base(), talkers.echoes(), "train.steps=1", "train.evaluate_every=never")
    words = [
        "train",
        "preference",
        "model.name=runs/latest",
        write(pairs()),
        "train.steps=1",
        "train.evaluate_every=never",
    ]
    succeed(*words)
    assert "is already finished" in succeed(*words).err
    (run,) = Path("runs").glob("preference-*")
    assert Path("runs/latest").resolve() == run.resolve()
    assert "which it would overwrite" in refuse(*words, f"run_dir={run}", "train.steps=2", "--accept-changes")


def groups_of(records, *words):
    experiment = talkers.experiment(write(records), "data.valid_fraction=0", *words, recipe="preference")
    found = experiment.train.dataset
    return [(found[at].prompt, found[at].replies) for at in range(len(found))], experiment


def test_every_format_of_a_pair_gives_the_same_tokens():
    def sharegpt(messages):
        return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in messages]

    model, sides = base(), ("chosen", "rejected")
    expected = groups_of(pairs(), model)[0]
    forms = [
        lambda each: {key: each["prompt"] + each[key] for key in sides},
        lambda each: {key: each["prompt"] + each[key] for key in sides} | {"prompt": each["prompt"][-1]["content"]},
        lambda each: {key: sharegpt(each[key])[0] for key in sides} | {"conversations": sharegpt(each["prompt"])},
        lambda each: {key: each[key][0]["content"] for key in sides} | {"messages": each["prompt"]},
    ]
    assert [groups_of(map(form, pairs()), model)[0] for form in forms] == [expected] * len(forms)

    texts = [{"prompt": "say red", "chosen": " red cat", "rejected": " blue"}]
    mixed = [each | {"prompt": each["prompt"][0]["content"]} for each in pairs()[::2]]
    assert groups_of(mixed, model)[0] == expected[::2]
    joined = [{key: texts[0]["prompt"] + texts[0][key] for key in sides}]
    assert groups_of(joined, model)[0] == groups_of(texts, model)[0]
    whole_chats = [
        {"messages": each["prompt"] + each["completion"], "label": str(each["label"])} for each in labelled()
    ]
    assert groups_of(whole_chats, model, "method.loss=kto")[0] == groups_of(labelled(), model, "method.loss=kto")[0]


def test_kto_takes_a_pair_as_two_replies_and_mismatches_each_with_another_prompts():
    found, _ = groups_of(pairs(3), base(), "method.loss=kto")
    whole, _ = groups_of(pairs(3), base())
    assert [(prompt, replies[0]) for prompt, replies in found] == [(p, reply) for p, both in whole for reply in both]
    assert [replies[1] for _, replies in found] == [reply for at in range(3) for reply in whole[at - 1][1]]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]}, "differ, from turn 1 on"),
        ({"chosen": "red cat", "rejected": "blue cat"}, "start with differ"),
        ({"prompt": "x", "chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("d")]}, "differs"),
        ({"prompt": "a", "completion": "b", "label": "good"}, "its label is 'good', and must be true or false"),
        ({"prompt": "a", "completion": "b", "label": 0.5}, "its label is 0.5"),
        ({"prompt": "a", "completion": "b", "label": True}, "Only method.loss=kto"),
        ({"prompt": "a", "chosen": "b"}, 'needs "chosen" and "rejected"'),
        ({"prompt": "", "chosen": "b", "rejected": "c"}, "prompt is empty"),
        ({"prompt": "a", "chosen": [user("b")], "rejected": [user("c")]}, "ends with a turn of user"),
        ([1], "has no fields"),
    ],
)
def test_a_bad_record_is_named_with_its_line_or_skipped(record, problem):
    records = [*pairs(2), record]
    with pytest.raises(sr.DataError, match=f"data.jsonl, line 3: .*{problem}"):
        groups_of(records, base())
    assert groups_of(records, "model.name=base", "data.on_error=skip")[1].data_summary()["train"]["skipped"] == 1


def test_pairs_that_are_equal_or_equal_once_cut_are_skipped_and_counted():
    long = "red cat " * 30
    records = [
        {"prompt": "say", "chosen": one, "rejected": other}
        for one, other in [("a", "b"), ("a", "a"), (f"{long}a", f"{long}b")]
    ]
    found, experiment = groups_of(records, base(), "data.max_length=24")
    skipped = {each["what"]: each["first"][-6:] for each in experiment.changes if "skipped" in each["what"]}
    assert (len(found), experiment.data_summary()["train"]["skipped"]) == (1, 2)
    assert skipped == {
        "pairs skipped, since their replies are equal": "line 2",
        "pairs skipped, since their replies are equal once they are tokenised and cut": "line 3",
    }
    with pytest.raises(sr.DataError, match=r"no record to use.*replies are equal"):
        groups_of(records[1:2], "model.name=base")


def test_another_method_is_another_run():
    words = [base(), write(pairs())]
    keys = ["method.beta=0.1", "method.beta=0.2", "method.loss=ipo"]
    assert len({talkers.experiment(*words, key, recipe="preference").folder().path for key in keys}) == 3


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "name", "count"),
    [("pairs_multiturn.json", "dpo", 200), ("politeness.jsonl", "dpo", 900), ("unpaired.jsonl", "kto", 120)],
)
def test_the_real_files_are_read_whole(shared_data, file, name, count):
    words = [base(), f"data.train={shared_data / 'preferences' / file}", f"method.loss={name}"]
    summary = talkers.experiment(*words, recipe="preference").data_summary()
    assert summary["train"]["examples"] + summary["train"]["skipped"] + summary["valid"]["examples"] == count
    assert summary["train"]["skipped"] <= 6

"""The grpo recipe, beside TRL and on every layout."""

import json
from pathlib import Path

import datasets
import post_training
import pytest
import talkers
import torch
import toys
import trl
from post_training import SGD, prompts, rewards, write
from processes import refuse, succeed

import samerun as sr
from samerun.modeling import by_example
from samerun.recipes.grpo import update
from samerun.tracking.folder import RunFolder

SMALL = ["method.generations=4", "sampling.max_tokens=10", "train.batch_size=3"]


def base(kind="Llama"):
    """It ends a reply about every fifth token."""
    talkers.saved(kind, template=talkers.TEMPLATE)
    config = json.loads((path := Path("base/generation_config.json")).read_text())
    path.write_text(json.dumps(config | {"eos_token_id": list(range(1, 290, 5))}))
    return "model.name=base"


def trained_here(*words, run="run"):
    experiment = talkers.experiment(*SMALL, *words, recipe="grpo")
    return experiment.fit(RunFolder(run), resume_from=None, accept_changes=False, debug=False)


def function(name, source):
    Path(f"{name}.py").write_text(source)
    return f"method.reward={name}:reward"


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.5, 0.7)])
def test_on_the_same_replies_the_loss_and_the_updates_are_those_of_trl(beta, temperature, monkeypatch):
    """One group is flat, and one reply has no reward."""
    source = """
def reward(prompts, completion_ids, answer, **columns):
    scores = [None if sum(ids) % 7 == 0 else sum(ids) % 5 for ids in completion_ids]
    return [1.0 if name == "red" else score for score, name in zip(scores, answer)]
"""
    monkeypatch.setattr(by_example, "_MOST_MASKED", 0 if beta else 10**6)  # either way to attend
    sampled, rollout = [], update.Rollout.__call__
    monkeypatch.setattr(update.Rollout, "__call__", lambda *args: sampled.extend(found := rollout(*args)) or found)
    words = [base(), write(prompts(3)), function("by_tokens", source), *SGD, "train.lr=0.3", "train.steps=3"]
    words += [f"method.beta={beta}", f"sampling.temperature={temperature}", "runtime.micro_batch_size=1"]
    ours = trained_here(*words, "data.valid_fraction=0").model.state_dict()
    assert None in [reward for each in sampled for reward in each.more["rewards"]]
    assert len({len(reply) for each in sampled for reply in each.replies}) > 3

    def same_replies(asked, trainer):
        step = trainer.state.global_step
        groups = {json.dumps(each.more["fields"]["prompt"]): each for each in sampled[3 * step : 3 * step + 3]}
        chosen = [groups[json.dumps(prompt)] for prompt in asked]
        replies = [group.replies[at % 4] for at, group in enumerate(chosen)]
        return {"prompt_ids": [group.prompt for group in chosen], "completion_ids": replies, "logprobs": None}

    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    options = post_training.trl_options(
        trl.GRPOConfig, 12, 3, 0.3, num_generations=4, beta=beta, temperature=temperature
    )
    exec(source, names := {})
    theirs = trl.GRPOTrainer(
        "base", names["reward"], options, datasets.Dataset.from_list(prompts(3)), rollout_func=same_replies
    )
    start = {name: each.clone() for name, each in theirs.model.state_dict().items()}
    theirs.train()
    assert toys.curve("run", "train/loss") == pytest.approx(post_training.logged_by(theirs, "loss"), abs=1e-5)
    assert toys.curve("run", "train/reward") == pytest.approx(post_training.logged_by(theirs, "reward"))
    assert toys.curve("run", "train/length") == pytest.approx(
        post_training.logged_by(theirs, "completions/mean_length")
    )
    assert toys.curve("run", "train/flat_groups") == pytest.approx([1 / 3] * 3)
    post_training.assert_same_change(ours, theirs.model.state_dict(), start)


def test_a_kill_changes_no_bit_and_another_layout_only_the_rounding(monkeypatch):
    words = ["train", "grpo", base(), write(prompts()), f"{rewards()},own_rewards:noisy", *SMALL, *SGD, "train.lr=0.1"]
    words += ["train.epochs=2", "checkpoints.every=2", "method.beta=0.1", "sampling.top_p=0.9"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 6)
    succeed(*words, "run_dir=split", "runtime.micro_batch_size=1", "--procs", 2)
    post_training.assert_same_to_rounding("split", "whole")
    logged = {"reward", "reward/vowels", "reward/noisy", "reward_std", "length", "cut_off", "flat_groups", "loss/kl"}
    assert {f"train/{name}" for name in logged} < toys.history("whole")[0].keys()

    assert "add method.reward=own_rewards:vowels,own_rewards:noisy" in refuse("evaluate", "whole")
    found = succeed("evaluate", "whole", words[4], "--json").json()
    assert found["reward"] == pytest.approx(max(toys.curve("whole", "valid/reward")))
    Path("own_rewards.py").write_text("raise SystemExit(9)")
    succeed("export", "whole", "--out", "out")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["Llama", "Gemma2"])
def test_with_lora_every_command_and_layout_works(kind):
    words = [
        "grpo",
        base(kind),
        write(prompts(20)),
        rewards(),
        *SMALL,
        *SGD,
        "model.lora.rank=4",
        "train.lr=0.3",
        "method.beta=0.1",
    ]
    assert "assistant:" in succeed("inspect", *words).out
    if kind == "Llama":
        succeed("check", *words, "--steps", 2)
    succeed("train", *words, "run_dir=run")
    for layout in ("runtime.shard=true", "runtime.tensor_parallel=2"):
        succeed("train", *words, "run_dir=split", layout, "runtime.recompute=true", "--procs", 2, "--fresh")
        post_training.assert_same_to_rounding("split", "run")
    assert "never imports code" in refuse("replay", "run", "--step", 2)
    assert succeed("replay", "run", "--step", 2, rewards(), "--json").json()["matches"] == "exactly"
    succeed("export", "run", "--out", "out")
    greedy = ["--temperature", "0", "--max-tokens", "5"]
    assert talkers.chat("run", "say red\n", *greedy) == talkers.chat("out", "say red\n", *greedy)
    assert "samples/train" in Path("run/report.html").read_text()


def test_it_learns_to_earn_a_reward():
    words = [base(), write(prompts(40)), "method.reward=regex", "method.pattern=e", "train.lr=0.01", "train.steps=15"]
    trained_here(*words, "train.evaluate_first=true", "method.valid_generations=16", "method.generations=8")
    before, *_, after = toys.curve("run", "valid/reward")
    assert after > 2 * before > 0


def test_under_lora_the_reference_shares_the_frozen_weights():
    words = [base(), write(prompts()), "method.reward=exact_match", "method.beta=0.1", "model.lora.rank=2"]
    parts = talkers.experiment(*words, recipe="grpo").parts
    assert set(parts["update_fn"].reference.parameters()) == {
        p for p in parts["model"].parameters() if not p.requires_grad
    }


@pytest.mark.parametrize("lora", [[], ["model.lora.rank=2"]], ids=["whole", "lora"])
def test_a_reward_run_scores_replies_as_it_scored_its_own_data(lora):
    pair = post_training.pairs(1)[0]
    words = [
        base(),
        write([pair]),
        "data.valid=data.jsonl",
        "method.loss=reward",
        "train.lr=0.01",
        "train.steps=3",
        *lora,
    ]
    talkers.experiment(*words, recipe="preference").fit(
        RunFolder("judge"), resume_from=None, accept_changes=False, debug=False
    )
    words = [
        "model.name=base",
        write([{"prompt": pair["prompt"]}]),
        "method.reward=judge",
        "data.valid_fraction=0",
        "train.steps=1",
    ]
    group = talkers.experiment(*words, recipe="grpo").train.dataset[0]
    (score,) = trained_here(*words).update_fn.rollout.rewards.values()
    chosen, rejected = score(group, [pair[key][0]["content"] for key in ("chosen", "rejected")], torch.device("cpu"))
    assert chosen - rejected == pytest.approx(max(toys.curve("judge", "valid/margin")), rel=1e-4)
    with pytest.raises(sr.ConfigError, match="no reward model"):
        trained_here(*words, "method.reward=base")


def test_exact_match_compares_the_reply_or_the_last_match_of_the_patterns_group():
    def scores(answer, texts, *more):
        words = ["model.name=base", write([{"question": "say", "answer": answer}]), "method.reward=exact_match", *more]
        experiment = talkers.experiment(*words, "data.valid_fraction=0", recipe="grpo")
        return experiment.parts["update_fn"].rollout.rewards["exact_match"](experiment.train.dataset[0], texts, None)

    base()
    assert scores(42, [" 42\n", "42.", "4"]) == [True, False, False]
    assert scores(["a", "b"], ["<a> or <c>", "<c> or <b>", "a"], "method.pattern=<(.)>") == [False, True, False]
    with pytest.raises(sr.DataError, match='line 1: it has no "answer"'):
        scores(None, [])


@pytest.mark.parametrize(
    ("name", "body", "told"),
    [
        ("raising", "1 / 0", r"raised ZeroDivisionError.* in raising.py, line 2"),
        ("undefined", "[float('nan')] * 4", "returned nan for the reply"),
        ("short", "[1.0]", r"returned \[1.0\] for 4 replies"),
        ("single", "1.0", "returned 1.0 for 4 replies"),
    ],
)
def test_a_faulty_reward_is_named_with_its_prompt(name, body, told):
    source = f"def reward(prompts, completions):\n    return {body} if prompts[0] == 'say blue' else [0.0] * 4"
    records = [{"prompt": f"say {colour}"} for colour in talkers.COLOURS]
    with pytest.raises(sr.DataError, match=rf"{name}:reward {told}.* on the prompt 'say blue' \(line 3\)"):
        trained_here(base(), write(records), function(name, source), "data.valid_fraction=0")


def test_a_reward_that_scores_nothing_is_told_and_so_is_a_change_to_its_file(caplog):
    source = "def reward(completions):\n    return [None] * len(completions)\n"
    words = [base(), write(prompts()), function("silent", source), "train.steps=1"]
    with pytest.raises(sr.DataError, match="gave None for every held-out reply"):
        trained_here(*words, run="other")
    trained_here(*words, "train.evaluate_every=never")
    function("silent", source + "# changed\n")
    trained_here(*words, "train.evaluate_every=never")
    assert caplog.text.count("The file of the reward reward has changed") == 1


def test_a_run_whose_groups_are_all_flat_is_warned(caplog):
    trained_here(base(), write(prompts()), "method.reward=exact_match", "train.steps=2")
    assert "In all 6 groups so far, every reply had the same reward" in caplog.text
    assert toys.curve("run", "train/flat_groups") == [1, 1]


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "Say what to reward"),
        (["method.reward=exact"], "not exact_match or regex"),
        (["method.reward=regex"], "needs a pattern"),
        (["method.reward=regex", "method.pattern=("], "no regular expression"),
        (["method.reward=nowhere:f"], "Cannot find the module 'nowhere' of the reward"),
        (["method.reward=exact_match", "sampling.temperature=0"], "Greedy replies"),
        (["method.reward=exact_match", "handlers.roll_back_on_spike=true"], "spikes in a sound run"),
        (["method.reward=exact_match", "method.generations=1"], "method.generations"),
    ],
)
def test_a_mistake_in_the_method_is_told_before_the_model_loads(words, told):
    with pytest.raises(sr.ConfigError, match=told):
        talkers.experiment("model.name=/nowhere", write(prompts()), *words, recipe="grpo")

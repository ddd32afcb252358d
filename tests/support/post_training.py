"""Preferences, prompts and rewards for the tiny language models."""

import json
import random
from pathlib import Path

import pytest
import talkers
import torch
import toys

# Plain SGD at a constant rate, so that a difference in the weights is one in the gradients.
SGD = ["optimizer.name=sgd", "train.schedule=constant", "train.warmup=0", "train.max_grad_norm=null"]
REWARDS = """
import random

def vowels(completions, **columns):
    texts = [each if isinstance(each, str) else each[0]["content"] for each in completions]
    return [sum(map(text.count, "aeiou")) / 3 + len(text) / 20 for text in texts]

def noisy(completions):
    return [random.random() for _ in completions]
"""


def said(generator, most=6):
    return " ".join(generator.choices(talkers.COLOURS + talkers.THINGS, k=generator.randint(1, most)))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def write(records, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records))
    return f"data.train={name}"


def read(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").split("\n")[:-1]]


def pairs(count=12):
    """Chats of one or three turns. The chosen reply says please."""
    generator = random.Random(0)

    def pair(number):
        history = [user(said(generator)), assistant(said(generator))] * (number % 2)
        replies = {"chosen": f"{said(generator)} please", "rejected": f"{said(generator)} again"}
        return {"prompt": [*history, user(f"say {said(generator)}")]} | {k: [assistant(v)] for k, v in replies.items()}

    return list(map(pair, range(count)))


def labelled(count=12):
    return [
        {"prompt": each["prompt"], "completion": each["chosen" if at % 3 else "rejected"], "label": at % 3 > 0}
        for at, each in enumerate(pairs(count))
    ]


def prompts(count=12):
    return [{"prompt": each["prompt"], "answer": talkers.COLOURS[at % 6]} for at, each in enumerate(pairs(count))]


def rewards(name="vowels"):
    Path("own_rewards.py").write_text(REWARDS)
    return f"method.reward=own_rewards:{name}"


def recipe_for(name):
    """The recipe, its data and its method, for "grpo" or a loss of `preference`."""
    if name == "grpo":
        return ["grpo", write(prompts()), rewards(), "sampling.max_tokens=6", "method.beta=0.1"]
    return ["preference", write(pairs(20)), f"method.loss={name}"]


def assert_same_to_rounding(one, other):
    for found, expected in zip(toys.history(one), toys.history(other), strict=True):
        texts = {name: each for name, each in expected.items() if isinstance(each, str)}
        numbers = {name: pytest.approx(expected[name], rel=1e-3, abs=1e-5) for name in expected.keys() - texts.keys()}
        assert found == numbers | texts
    torch.testing.assert_close(toys.weights(one), toys.weights(other), rtol=0, atol=1e-5)


def assert_same_change(found, expected, start):
    """Compares what training has added to the weights, since the weights themselves would be close in any case."""
    changes = [torch.cat([(each[name] - start[name]).flatten() for name in expected]) for each in (found, expected)]
    assert changes[1].norm() > 1e-3
    assert (changes[0] - changes[1]).norm() < 1e-3 * changes[1].norm()


def trl_options(kind, batch_size, steps, lr, **more):
    return kind(
        "trl",
        per_device_train_batch_size=batch_size,
        max_steps=steps,
        learning_rate=lr,
        optim="sgd",
        lr_scheduler_type="constant",
        max_grad_norm=0,
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **more,
    )


def logged_by(trainer, name):
    return [line[name] for line in trainer.state.log_history if name in line]

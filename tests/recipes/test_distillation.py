"""`model.teacher`, beside TRL's divergence on the stock models' full logits."""

import shutil

import post_training
import pytest
import talkers
import tiny_recipes
import torch
import toys
import transformers
from post_training import SGD
from processes import succeed
from trl.experimental.gkd import GKDTrainer

import samerun as sr
from samerun.modeling import loss
from samerun.recipes.language import routes


def teacher(kind="GPT2", template=talkers.TEMPLATE, **options):
    talkers.saved(kind, "teacher", template, **options)
    return "model.teacher=teacher"


@pytest.mark.parametrize(
    ("student", "tutor", "weight", "temperature"),
    [("Llama", "GPT2", 1, 1), ("Llama", "Gemma2", 0.25, 2), ("Cohere", "Granite", 1, 1), ("T5", "Bart", 1, 1)],
)
def test_the_loss_and_its_gradient_are_trls_and_no_more_than_a_chunk_of_logits_is_made(
    student, tutor, weight, temperature, monkeypatch
):
    words = [
        talkers.saved(student, template=talkers.TEMPLATE),
        talkers.echoes(),
        teacher(tutor, **{"logits_scaling": 0.1} if tutor == "Granite" else {}),
    ]
    parts = talkers.experiment(
        *words, f"model.teacher_weight={weight}", f"model.teacher_temperature={temperature}"
    ).parts
    batch, rows, logits_of = (
        parts["train"].collate_fn([parts["train"].dataset[at] for at in range(8)]),
        [],
        routes.logits_of,
    )
    monkeypatch.setitem(loss.TARGETS_AT_ONCE, "cpu", 8)
    monkeypatch.setattr(routes, "logits_of", lambda model, states: rows.append(len(states)) or logits_of(model, states))
    found = parts["step_fn"](parts["model"].train(), batch)["loss"]
    found.backward()
    assert (max(rows), sum(rows)) == (8, 4 * len(batch.targets))  # two models, in each of the two passes

    auto = transformers.AutoModelForSeq2SeqLM if student == "T5" else transformers.AutoModelForCausalLM
    stock, stock_teacher = auto.from_pretrained("base"), auto.from_pretrained("teacher")

    def logits(model, example):
        tokens, start = torch.tensor([example.tokens]), example.is_target.index(True)
        if student == "T5":
            return model(tokens[:, :start], labels=tokens[:, start:].clone()).logits[0]
        return model(tokens).logits[0, :-1][example.is_target[1:]]

    own, taught = (torch.cat([logits(model, each) for each in batch.examples]) for model in (stock, stock_teacher))
    divergence = GKDTrainer.generalized_jsd_loss(
        own[None], taught[None].detach(), batch.targets[None], beta=0, temperature=temperature
    )
    expected = weight * temperature**2 * divergence + (1 - weight) * torch.nn.functional.cross_entropy(
        own, batch.targets
    )
    expected.backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *({name: p.grad for name, p in each.named_parameters()} for each in (parts["model"], stock))
    )


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["dialogue", "lm"])
def test_a_kill_changes_no_bit_another_layout_only_the_rounding_and_the_run_opens_without_its_teacher(
    recipe, monkeypatch
):
    data = [talkers.echoes()] if recipe == "dialogue" else [tiny_recipes.documents(20), "data.max_length=16"]
    words = ["train", recipe, talkers.saved(template=talkers.TEMPLATE), teacher(initializer_range=0.2), *data, *SGD]
    words += ["model.lora.rank=2", "train.lr=0.5", "train.steps=6", "checkpoints.every=2"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 5)
    succeed(*words, "run_dir=split", "runtime.micro_batch_size=3", "runtime.shard=true", "--procs", 2)
    post_training.assert_same_to_rounding("split", "whole")
    shutil.rmtree("teacher")
    assert succeed("evaluate", "whole", "--json").json()["loss"] == pytest.approx(
        min(toys.curve("whole", "valid/loss"))
    )


def test_another_vocabulary_is_refused_and_role_tokens_that_the_teacher_lacks_are_told(caplog):
    words = [talkers.saved(), talkers.echoes(), teacher(template=None)]
    parts = talkers.experiment(*words).parts
    assert parts["step_fn"](parts["model"].train(), next(iter(parts["train"])))["loss"] > 0
    assert "The teacher has never seen the 4 tokens" in caplog.text
    talkers.tokenizer(marks=["<other>"]).save_pretrained("teacher")
    with pytest.raises(sr.ConfigError, match="another vocabulary than the student"):
        talkers.experiment(*words)

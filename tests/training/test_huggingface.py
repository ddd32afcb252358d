"""Tiny stock models, checked against what they do on their own."""

import copy

import pytest
import torch
import toys
import transformers
from torch import nn
from torch.utils.data import DataLoader

import samerun as sr

BERT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 12}
BART = {
    **{"d_model": 8, "vocab_size": 12, "encoder_layers": 1, "decoder_layers": 1},
    **{"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},
}
MODELS = {
    "GPT2LMHeadModel": {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 12, "bos_token_id": 0, "eos_token_id": 0},
    "LlamaForCausalLM": BERT,
    "BertForMaskedLM": BERT,
    "BertForTokenClassification": {**BERT, "num_labels": 12},
    "BertForSequenceClassification": {**BERT, "num_labels": 12},
    "BartForCausalLM": BART,
    "BartForConditionalGeneration": BART,
}


def build(name):
    sr.seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(**MODELS[name]))


def samples(name):
    ids = torch.randint(3, 12, (8, 9), generator=torch.Generator().manual_seed(0))
    labels = ids.masked_fill(torch.arange(9) > torch.arange(8)[:, None] + 1, -100)
    labels = ids[:, 0] if "Sequence" in name else labels
    return [{"input_ids": ids[i], "labels": labels[i], "note": f"row {i}"} for i in range(8)]


def stacked(rows):
    return {key: torch.stack([row[key] for row in rows]) for key in ("input_ids", "labels")}


@pytest.mark.parametrize("name", MODELS)
def test_split_batches_give_the_stock_models_gradient_and_loss(name):
    model, rows = build(name), samples(name)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
    stock = copy.deepcopy(model)
    loss = stock(**stacked(rows)).loss
    loss.backward()
    trainer = toys.trainer(model=model, optimizer=torch.optim.SGD(model.parameters()), loss_fn=None, micro=3, steps=1)
    assert trainer.evaluate(rows)["loss"] == pytest.approx(loss.item(), rel=1e-6)
    assert trainer.fit(DataLoader(rows)).output["loss"] == pytest.approx(loss.item(), rel=1e-6)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in stock.parameters()])


def test_accuracy_and_predictions_of_a_causal_model_line_up_with_its_labels():
    model, rows = build("GPT2LMHeadModel").eval(), samples("GPT2LMHeadModel")
    batch, trainer = stacked(rows), sr.Trainer(model, batch_size=3, metrics={"accuracy": sr.metrics.Accuracy()})
    logits, labels = model(**batch).logits, batch["labels"][:, 1:]
    hits = (logits[:, :-1].argmax(-1) == labels).sum() / (labels != -100).sum()
    assert trainer.evaluate(rows)["accuracy"] == pytest.approx(hits.item())
    torch.testing.assert_close(trainer.predict([{"input_ids": row["input_ids"]} for row in rows]), logits)


def test_it_trains_with_dropout_resumes_and_exports_a_from_pretrained_folder():
    def make(run_dir):
        saving = sr.Checkpoints(every=2, best="loss")
        return toys.trainer(run_dir, build("GPT2LMHeadModel").eval(), loss_fn=None, batch_size=3, checkpoints=saving)

    rows, whole = samples("GPT2LMHeadModel"), make("whole")
    whole.fit(rows, rows)
    toys.paused_at(make("cut"), 4).fit(rows, rows)
    make("cut").fit(rows, rows)
    toys.assert_same_run("whole", "cut")
    assert whole.model.transformer.drop.training

    loaded = transformers.AutoModelForCausalLM.from_pretrained("whole/model")
    toys.assert_identical(loaded.state_dict(), whole.model.state_dict())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    warm = toys.trainer(model=build("GPT2LMHeadModel"), loss_fn=None, epochs=0)
    warm.fit(rows, init_from="whole/model")
    toys.assert_identical(warm.model.state_dict(), whole.model.state_dict())


def test_a_pretrained_part_of_a_users_model_wakes_from_eval_mode():
    model = nn.ModuleDict({"backbone": build("GPT2LMHeadModel").eval()})
    toys.trainer(model=model, step_fn=lambda net, batch: net["backbone"](batch, labels=batch).loss).fit(
        torch.ones(8, 3).long()
    )
    assert model["backbone"].transformer.drop.training

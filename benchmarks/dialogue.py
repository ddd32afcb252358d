"""The dialogue recipe's fast path beside GPT2DoubleHeadsModel with per-batch padding, on distilgpt2 and PersonaChat."""

import copy
import time

import inputs
import torch
import transformers
from race import race

import samerun as sr
from samerun.config.loading import load_config
from samerun.experiments.experiment import Experiment

UPDATES, RANKINGS = 9, 7


def as_double_heads(model):
    """The stock model, with the same weights."""
    config = copy.deepcopy(model.config)
    config.summary_first_dropout = 0.0
    config._attn_implementation = "sdpa"
    stock = transformers.GPT2DoubleHeadsModel(config)
    stock.transformer.load_state_dict(model.transformer.state_dict())
    stock.multiple_choice_head.summary.weight.data = model.choice_head.weight.detach().clone()
    return stock


def padded(examples):
    groups = [[e.tokens, *(e.tokens[: e.is_target.index(True)] + other for other in e.distractors)] for e in examples]
    lengths = torch.tensor([list(map(len, group)) for group in groups])
    tokens = torch.zeros(*lengths.shape, lengths.max(), dtype=torch.long)
    labels = torch.full_like(tokens, -100)
    for at, (group, example) in enumerate(zip(groups, examples, strict=True)):
        for branch, row in enumerate(group):
            tokens[at, branch, : len(row)] = torch.tensor(row)
        labels[at, 0, : len(example.tokens)] = torch.tensor(example.tokens).masked_fill(
            ~torch.tensor(example.is_target), -100
        )
    return {
        "input_ids": tokens,
        "mc_token_ids": lengths - 2,
        "labels": labels,
        "mc_labels": torch.zeros_like(lengths[:, 0]),
    }


def taking_turns(works, batches):
    """Each contender goes through the same batches, and also returns its loss on the last."""

    def contender(work):
        own = iter(batches)

        def turn():
            start, loss = time.perf_counter(), work(next(own)).item()
            return time.perf_counter() - start, loss

        return turn

    return {name: contender(work) for name, work in zip(("`GPT2DoubleHeadsModel`", "samerun"), works, strict=True)}


def main():
    experiment = Experiment(
        *load_config("dialogue", [f"data.train={inputs.data(inputs.PERSONAS)}", "data.candidates=2"])
    )
    model, step = experiment.parts["model"], experiment.parts["step_fn"]
    sr.seed(0)
    stock = as_double_heads(model)
    for module in (*stock.modules(), *model.modules()):
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0  # or the two could not reach the same loss

    def draw(dataset, count, size):
        return [[dataset[at] for at in rows] for rows in torch.randperm(len(dataset))[: count * size].view(count, size)]

    def stock_loss(batch):
        output = stock(**padded(batch))
        return output.loss + output.mc_loss

    def our_terms(batch):
        return step(model, experiment.train.collate_fn(batch))["loss"]

    def updating(module, loss_of):
        optimizer = torch.optim.AdamW(module.train().parameters(), lr=1e-5, fused=True)

        def update(batch):
            (loss := loss_of(batch)).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        return update

    def stock_ranking(batch):
        return stock(**{name: each for name, each in padded(batch).items() if name != "labels"}).mc_loss

    with torch.no_grad():
        stock.eval(), model.eval()
        works = stock_ranking, lambda batch: our_terms(batch)["choice"]
        contenders = taking_turns(works, draw(experiment.valid.dataset, RANKINGS + 1, 1))
        race("Ranking 20 candidates", contenders, rounds=RANKINGS, unit="s", tolerance=1e-3)
    works = updating(stock, stock_loss), updating(model, lambda batch: sum(our_terms(batch).values()))
    contenders = taking_turns(works, draw(experiment.train.dataset, UPDATES + 1, 4))
    race("An update on 4 examples with 2 candidates", contenders, rounds=UPDATES, unit="s", tolerance=0.01)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()

"""The dialogue recipe's fast path beside GPT2DoubleHeadsModel with per-batch padding, on distilgpt2 and PersonaChat."""

import copy
import statistics
import sys
import time
from pathlib import Path

import torch
import transformers

import samerun as sr
from samerun.recipes.experiment import Experiment
from samerun.recipes.loading import load_config

DATA = Path(__file__).parents[2] / "shared" / "data" / "personachat" / "personachat.json"
UPDATES, RANKINGS = 8, 5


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


def compare(name, batches, stock, ours):
    seconds = {stock: [], ours: []}
    for batch in batches:
        for work, times in seconds.items():
            start = time.perf_counter()
            work(batch)
            times.append(time.perf_counter() - start)
    theirs, own = (times[1:] for times in seconds.values())  # the first makes the optimizer's state
    ratios = [one / other for one, other in zip(theirs, own, strict=True)]
    speed = f"{sum(theirs) / sum(own):.1f}x ({min(ratios):.1f} to {max(ratios):.1f})"
    print(f"| {name} | {statistics.mean(theirs):.2f} s | {statistics.mean(own):.2f} s | {speed} |", flush=True)


def main():
    experiment = Experiment(*load_config("dialogue", [f"data.train={DATA}", "data.candidates=2"]))
    model, step = experiment.parts["model"], experiment.parts["step_fn"]
    sr.seed(0)
    stock = as_double_heads(model)

    def draw(dataset, count, size):
        return [[dataset[at] for at in rows] for rows in torch.randperm(len(dataset))[: count * size].view(count, size)]

    def stock_loss(batch):
        output = stock(**padded(batch))
        return output.loss + output.mc_loss

    def our_loss(batch):
        return sum(step(model, experiment.train.collate_fn(batch))["loss"].values())

    def updating(module, loss_of):
        optimizer = torch.optim.AdamW(module.train().parameters(), lr=1e-5, fused=True)

        def update(batch):
            loss_of(batch).backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return update

    def stock_ranking(batch):
        return stock(**{name: each for name, each in padded(batch).items() if "labels" not in name}).mc_logits

    training = draw(experiment.train.dataset, UPDATES + 1, 4)
    print("| Work | Stock | samerun | Speed |\n|---|---|---|---|")
    with torch.no_grad():
        stock.eval(), model.eval()
        torch.testing.assert_close(our_loss(training[0]), stock_loss(training[0]), rtol=1e-4, atol=0)
        compare("Ranking 20 candidates", draw(experiment.valid.dataset, RANKINGS + 1, 1), stock_ranking, our_loss)
    compare(
        "An update on 4 examples with 2 candidates", training, updating(stock, stock_loss), updating(model, our_loss)
    )


if __name__ == "__main__":
    if not DATA.exists():
        sys.exit(f"This needs the PersonaChat sample in {DATA}.")
    torch.set_num_threads(1)
    main()

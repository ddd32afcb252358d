"""One script for any number of processes: `torchrun --nproc-per-node 2 examples/many_processes.py`."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import samerun as sr

with sr.rank_zero_first():  # where a download would go
    pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16), torch.tensor(labels)

sr.seed(0)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10)).double()
trainer = sr.Trainer(
    model,
    torch.optim.AdamW(model.parameters(), lr=0.02),
    loss_fn=nn.CrossEntropyLoss(),
    batch_size=128,  # on all processes together
    epochs=6,
    schedule=sr.Schedule("cosine"),
    metrics={"accuracy": sr.metrics.Accuracy()},
    checkpoints=sr.Checkpoints(every="10 steps"),
    runtime=sr.Runtime(micro_batch_size=64, shard=True),
    run_dir="runs/many-processes",
)
state = trainer.fit((x[::2], y[::2]), (x[1::2], y[1::2]))
if sr.rank() == 0:
    print("accuracy", state.metrics["accuracy"])

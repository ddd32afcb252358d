"""A script in Ignite's style on the bare Engine. Kill it and run it again: it ends with the same weights."""

import torch
from sklearn.datasets import load_digits
from sklearn.metrics import balanced_accuracy_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import samerun as sr
from samerun import Events, handlers, metrics

sr.seed(0)
x, y = load_digits(return_X_y=True)
train, valid = random_split(TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y)), [0.8, 0.2])
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
optimizer, loss_fn = torch.optim.Adam(model.parameters(), lr=0.02), nn.CrossEntropyLoss()

trainer = sr.create_supervised_trainer(model, optimizer, loss_fn)
balanced = metrics.EpochMetric(lambda y_pred, y: balanced_accuracy_score(y, y_pred.argmax(1)))
evaluator = sr.create_supervised_evaluator(model, {"loss": metrics.Loss(loss_fn), "balanced": balanced})


@trainer.on(Events.EPOCH_COMPLETED)
def validate(engine):
    scores = evaluator.run(DataLoader(valid, batch_size=256)).metrics
    print(f"epoch {engine.state.epoch}: loss {scores['loss']:.3f}, balanced accuracy {scores['balanced']:.3f}")


handlers.LearningRate(optimizer, sr.Schedule(warmup="1 epoch")).attach(trainer)
handlers.ReduceOnPlateau("loss", factor=0.3, patience=1).attach(trainer, evaluator)
handlers.EarlyStopping("balanced", mode="max", patience=5).attach(trainer, evaluator)
handlers.TensorBoard("runs/ignite-style/tensorboard").attach(trainer, evaluator)
handlers.Checkpoint({"model": model, "optimizer": optimizer}, "runs/ignite-style").attach(trainer)
handlers.TerminateOnNan().attach(trainer)
handlers.ProgressBar().attach(trainer)

trainer.run(DataLoader(train, batch_size=64, shuffle=True), max_epochs=100)

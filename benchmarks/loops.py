"""One job in each trainer: a classifier, AdamW at a constant rate, no clipping, and the batches of a loader."""

import logging
import warnings

import lightning
import torch
import torch.nn.functional as F
import transformers
from ignite.engine import create_supervised_trainer
from ignite.handlers import ProgressBar

import samerun as sr


def bare(model, optimizer, loader, epochs, folder):
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def samerun(model, optimizer, loader, epochs, folder):
    """With its defaults: the bar, history and TensorBoard for each update, a checkpoint and the report."""
    sr.Trainer(model, optimizer, loss_fn=F.cross_entropy, epochs=epochs, run_dir=folder).fit(loader)


def ignite(model, optimizer, loader, epochs, folder):
    """With its progress bar, and nothing else."""
    engine = create_supervised_trainer(model, optimizer, F.cross_entropy)
    ProgressBar().attach(engine, output_transform=lambda loss: {"loss": loss})
    engine.run(loader, max_epochs=epochs)


def lightning_trainer(model, optimizer, loader, epochs, folder):
    """With its progress bar, and no logger or checkpoints."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return optimizer

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_model_summary"], False)
    with warnings.catch_warnings(action="ignore"):
        lightning.Trainer(max_epochs=epochs, accelerator="cpu", **off).fit(Module(), loader)


def hugging_face(model, optimizer, loader, epochs, folder):
    """With its progress bar, and no logs or checkpoints."""

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return Batches()

        def compute_loss(self, model, inputs, **_):
            return F.cross_entropy(model(inputs["x"]), inputs["y"])

    class Batches:
        def __len__(self):
            return len(loader)

        def __iter__(self):
            return ({"x": x, "y": y} for x, y in loader)

    off = {"logging_strategy": "no", "save_strategy": "no", "report_to": [], "logging_nan_inf_filter": False}
    arguments = transformers.TrainingArguments(
        folder, num_train_epochs=epochs, max_grad_norm=0, use_cpu=True, disable_tqdm=False, **off
    )
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
    Trainer(model, arguments, train_dataset=loader, optimizers=(optimizer, constant)).train()

"""Fine-tuning on chats with the loss on replies only, beside TRL. Each run is a process of its own. Linux only."""

import dataclasses
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import inputs
from race import race

# A third of the layers, so that a padded batch fits in 16 GB.
MODEL, LAYERS = inputs.SMOLLM2, 10
BATCH, UPDATES, RATE, LONGEST = 8, 3, 1e-4, 8192  # nothing is cut, since the two would cut in different places
# TRL finds the replies by these markers.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{% endif %}"
)


def prepare(folder):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=LAYERS, dtype=torch.float32)
    model.save_pretrained(f"{folder}/model")
    transformers.AutoTokenizer.from_pretrained(MODEL, chat_template=TEMPLATE).save_pretrained(f"{folder}/model")
    Path(folder, "chats.jsonl").write_text(
        "\n".join(inputs.data(inputs.CHATS).read_text().split("\n")[: BATCH * UPDATES])
    )


def with_trl(folder, micro):
    """Without its default recomputing, which costs time."""
    import datasets
    import transformers
    import trl

    moments = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            moments.append(time.perf_counter())

        on_train_end = on_train_begin

    config = trl.SFTConfig(
        f"{folder}/trl",
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=BATCH // micro,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        assistant_only_loss=True,
        max_length=LONGEST,
        train_sampling_strategy="sequential",
        gradient_checkpointing=False,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    chats = datasets.Dataset.from_list([json.loads(line) for line in Path(folder, "chats.jsonl").open()])  # noqa: SIM115
    trainer = trl.SFTTrainer(f"{folder}/model", config, train_dataset=chats, callbacks=[Clock()])
    trainer.train()
    return moments[1] - moments[0], trainer.state.log_history[UPDATES - 1]["loss"]


def with_samerun(folder, micro):
    """The dialogue recipe, in the order of the file."""
    import samerun as sr
    from samerun.config.loading import load_config
    from samerun.experiments.experiment import Experiment
    from samerun.tracking.folder import RunFolder

    keys = {"data.train": f"{folder}/chats.jsonl", "data.valid_fraction": 0, "data.max_length": LONGEST}
    keys |= {"train.batch_size": BATCH, "train.epochs": 1, "train.lr": RATE, "train.schedule": "constant"}
    keys |= {"train.warmup": 0, "optimizer.weight_decay": 0, "model.name": f"{folder}/model"}
    keys |= {"runtime.micro_batch_size": micro, "runtime.device": "cpu"}
    experiment = Experiment(*load_config("dialogue", [f"{key}={value}" for key, value in keys.items()]))
    trainer, train, _ = experiment.assembled(RunFolder(tempfile.mkdtemp(dir=folder)))
    moments = []
    for event in (sr.Events.EPOCH_STARTED, sr.Events.EPOCH_COMPLETED):
        trainer.add_event_handler(event, lambda: moments.append(time.perf_counter()))
    loss = trainer.fit(dataclasses.replace(train, shuffle=False)).metrics["train/loss"]
    return moments[1] - moments[0], loss


def in_this_process(folder, name, micro):
    seconds, loss = {"TRL": with_trl, "samerun": with_samerun}[name](folder, int(micro))
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(folder, "result.json").write_text(json.dumps([seconds / UPDATES, loss, peak / 1e9]))


def main(folder):
    def child(*words):
        settings = os.environ | {"SAMERUN_CACHE": folder}
        done = subprocess.run([sys.executable, __file__, folder, *words], env=settings, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)

    def run(label, name, micro):
        child(name, str(micro))
        seconds, loss, peak = json.loads(Path(folder, "result.json").read_text())
        peaks[label] = max(peaks.get(label, 0), peak)
        return seconds, loss

    child()
    ways = {f"{name}, micro-batches of {micro}": (name, micro) for micro in (BATCH, 1) for name in ("TRL", "samerun")}
    contenders, peaks = {label: functools.partial(run, label, *way) for label, way in ways.items()}, {}
    race(f"An update on {BATCH} chats", contenders, rounds=3, unit="s", tolerance=0.01, is_warm=True)
    print("\nPeak memory:", "; ".join(f"{label}: {peak:.1f} GB" for label, peak in peaks.items()))


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit((in_this_process if sys.argv[2:] else prepare)(*sys.argv[1:]))
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)

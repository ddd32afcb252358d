"""DPO and GRPO beside TRL, and `generate` beside transformers. Each run is a process of its own. Linux only."""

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

LAYERS = 10  # for DPO, as in fine_tuning.py. Sampling needs the whole model, or no reply would ever end.
PAIRS, PAIRS_AT_ONCE, RATE, LONGEST = 8, 4, 1e-6, 8192
GROUPS, REPLIES, REPLY_TOKENS, PROMPT_TOKENS = 2, 8, 128, range(200, 400)
PROMPTS, COMPLETION_TOKENS = 256, 32
ROUNDS = 2


def varied(completions, **_):
    """A reward that differs within every group, so that samerun skips none."""
    return [at % 3 for at in range(len(completions))]


def records(folder, name):
    return [json.loads(line) for line in Path(folder, f"{name}.jsonl").read_text().splitlines()]


def prepare(folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(inputs.SMOLLM2)
    for name, options in {"part": {"num_hidden_layers": LAYERS}, "whole": {}}.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(inputs.SMOLLM2, dtype=torch.float32, **options)
        model.save_pretrained(f"{folder}/{name}")
        tokenizer.save_pretrained(f"{folder}/{name}")

    def chat(turns):
        roles = {"human": "user", "gpt": "assistant", "system": "system"}
        return [{"role": roles[turn["from"]], "content": turn["value"]} for turn in turns]

    def length(record):
        return len(tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True).input_ids)

    pairs = [
        {"prompt": chat(each["conversations"]), **{key: chat([each[key]]) for key in ("chosen", "rejected")}}
        for each in json.loads(inputs.data(inputs.PAIRS).read_text())
    ]
    asked = list({json.dumps(each["prompt"]): {"prompt": each["prompt"]} for each in pairs}.values())
    short = [json.loads(line)["prompt"] for line in inputs.data(inputs.POLITENESS).read_text().splitlines()]
    mixed = [each for each in asked if length(each) < PROMPT_TOKENS.stop][: PROMPTS // 4]
    mixed += [{"prompt": [{"role": "user", "content": text}]} for text in short[: PROMPTS - len(mixed)]]
    chosen = {
        "dpo": [each for each in pairs if len(each["prompt"]) > 2][:PAIRS],
        "grpo": [each for each in asked if length(each) in PROMPT_TOKENS][:GROUPS],
        "generate": sorted(mixed, key=lambda each: json.dumps(each)[::-1]),  # in no order of length
    }
    for name, found in chosen.items():
        Path(folder, f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in found))
        lengths = list(map(length, found))
        print(f"{name}: {len(found)} prompts of {min(lengths)} to {max(lengths)} tokens, {sum(lengths)} in all")


def with_trl(folder, job, micro, *more):
    """Without its default recomputing, which costs time. Its reference pass is timed, also when it comes first."""
    import datasets
    import trl

    shared = {"learning_rate": RATE, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused"}
    shared |= {"gradient_checkpointing": False, "use_cpu": True, "bf16": False, "num_train_epochs": 1}
    shared |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "per_device_train_batch_size": int(micro)}
    data, before = datasets.Dataset.from_list(records(folder, job)), []
    if job == "dpo":
        precompute = trl.DPOTrainer._precompute_ref_logps

        def timed(*arguments, **options):
            start, found = time.perf_counter(), precompute(*arguments, **options)
            before.append(time.perf_counter() - start)
            return found

        trl.DPOTrainer._precompute_ref_logps = timed
        shared |= {"gradient_accumulation_steps": PAIRS_AT_ONCE // int(micro), "train_sampling_strategy": "sequential"}
        config = trl.DPOConfig(f"{folder}/trl", max_length=LONGEST, precompute_ref_log_probs=bool(more), **shared)
        datasets.disable_caching()
        trainer = trl.DPOTrainer(f"{folder}/part", args=config, train_dataset=data)
    else:
        shared |= {"gradient_accumulation_steps": GROUPS * REPLIES // int(micro), "num_generations": REPLIES}
        config = trl.GRPOConfig(f"{folder}/trl", max_completion_length=REPLY_TOKENS, **shared)
        trainer = trl.GRPOTrainer(f"{folder}/whole", varied, config, data)
    start = time.perf_counter()
    trainer.train()
    last = trainer.state.log_history[-2]
    return time.perf_counter() - start + sum(before), last["loss" if job == "dpo" else "completions/mean_length"]


def with_samerun(folder, job, micro):
    """In the order of the file, until the last update. It does not save, since TRL does not."""
    import samerun as sr
    from samerun.config.loading import load_config
    from samerun.experiments.experiment import Experiment

    keys = {"data.train": f"{folder}/{job}.jsonl", "data.valid_fraction": 0, "data.max_length": LONGEST}
    keys |= {"train.lr": RATE, "train.schedule": "constant", "train.warmup": 0, "runtime.micro_batch_size": micro}
    if job == "dpo":
        keys |= {"model.name": f"{folder}/part", "train.batch_size": PAIRS_AT_ONCE}
    else:
        keys |= {"model.name": f"{folder}/whole", "train.batch_size": GROUPS, "method.reward": f"{__file__}:varied"}
        keys |= {"method.generations": REPLIES, "sampling.max_tokens": REPLY_TOKENS}
    words = [f"{key}={value}" for key, value in keys.items()]
    trainer, train, _ = Experiment(*load_config("preference" if job == "dpo" else job, words)).assembled(None)
    moments = [time.perf_counter()]
    trainer.add_event_handler(sr.Events.EPOCH_COMPLETED, lambda: moments.append(time.perf_counter()))
    state = trainer.fit(dataclasses.replace(train, shuffle=False))
    return moments[1] - moments[0], state.metrics["train/loss" if job == "dpo" else "train/length"]


def generate_with_transformers(folder, job, size, *is_sorted):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/whole")
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/whole", padding_side="left")
    start, size, texts = time.perf_counter(), int(size), []
    prompts = tokenizer.apply_chat_template(
        [each["prompt"] for each in records(folder, job)], add_generation_prompt=True
    )
    prompts = sorted(prompts.input_ids, key=len) if is_sorted else prompts.input_ids
    for first in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[first : first + size]}, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=COMPLETION_TOKENS, do_sample=False)
        texts += tokenizer.batch_decode(tokens[:, batch.input_ids.shape[1] :], skip_special_tokens=True)
    return time.perf_counter() - start, sum(map(len, texts))


def generate_with_samerun(folder, job, size):
    from samerun.experiments.generating import answer
    from samerun.experiments.writer import Writer

    keys = [f"sampling.max_tokens={COMPLETION_TOKENS}", f"runtime.eval_batch_size={size}"]
    writer, out = Writer(f"{folder}/whole", keys, None, None), Path(folder, "out.jsonl")
    out.unlink(missing_ok=True)
    start = time.perf_counter()
    answer(writer, Path(folder, f"{job}.jsonl"), out)
    return time.perf_counter() - start, sum(len(each["completion"]) for each in records(folder, "out"))


# By job: the title, how closely the last figures must agree, and the contenders. The first is the one to beat.
RACES = {
    "dpo": (
        f"DPO on {PAIRS} multi-turn pairs, with the reference pass",
        0.01,
        {
            "TRL, micro-batches of 1, reference first": (with_trl, 1, "precomputed"),
            "TRL, micro-batches of 1": (with_trl, 1),
            "samerun, micro-batches of 1": (with_samerun, 1),
        },
    ),
    "grpo": (
        f"A GRPO update on {GROUPS} prompts with {REPLIES} replies. The last column is their mean length",
        0.2,
        {
            "TRL, micro-batches of 4 replies": (with_trl, 4),
            "TRL, micro-batches of 1 reply": (with_trl, 1),
            "samerun, one micro-batch": (with_samerun, GROUPS),
        },
    ),
    "generate": (
        f"Greedy replies to {PROMPTS} prompts. The last column is their characters",
        0.001,
        {
            "model.generate, batches of 32 sorted by length": (generate_with_transformers, 32, "sorted"),
            "samerun, batches of 32": (generate_with_samerun, 32),
        },
    ),
}


def in_this_process(folder, job, label):
    work, *arguments = RACES[job][2][label]
    seconds, figure = work(folder, job, *arguments)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    Path(folder, "result.json").write_text(json.dumps([seconds, figure, peak / 1e9]))


def main(folder, jobs):
    def child(*words):
        with tempfile.TemporaryDirectory(dir=folder) as cache:
            command, settings = [sys.executable, __file__, "--in", folder, *words], {"SAMERUN_CACHE": cache}
            done = subprocess.run(
                command,
                env=os.environ | settings,
                stderr=subprocess.PIPE,
                stdout=subprocess.PIPE if words else None,
                text=True,
            )
        if done.returncode:
            sys.exit(done.stderr)

    def run(job, label):
        child(job, label)
        seconds, figure, peak = json.loads(Path(folder, "result.json").read_text())
        peaks[label] = max(peaks.get(label, 0), peak)
        return seconds, figure

    child()
    for job in jobs:
        (title, tolerance, ways), peaks = RACES[job], {}
        contenders = {label: functools.partial(run, job, label) for label in ways}
        race(title, contenders, rounds=ROUNDS, unit="s", tolerance=tolerance, is_warm=True)
        print("\nPeak memory:", "; ".join(f"{label}: {peak:.1f} GB" for label, peak in peaks.items()), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in"]:
        sys.exit((in_this_process if sys.argv[3:] else prepare)(*sys.argv[2:]))
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch, sys.argv[1:] or RACES)

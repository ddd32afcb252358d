"""The language recipes on one GPU in bf16, beside a hand-written loop, the Hugging Face Trainer, TRL and double heads.

    python benchmarks/gpu.py [lm] [heads] [full] [lora] [--profile FOLDER]

The models have the sizes of the real ones and random weights, which cost the same time and need no download.
"""

import argparse
import dataclasses
import itertools
import json
import os
import tempfile
from pathlib import Path

os.environ["USE_HUB_KERNELS"] = "NO"

import inputs
import torch
import transformers
from dialogue import as_double_heads, padded
from fine_tuning import TEMPLATE
from race import race
from turns import UPDATES_IN_A_TURN, Contender, warm_up

import samerun as sr
from samerun.config.loading import load_config
from samerun.experiments.experiment import Experiment
from samerun.tracking.folder import RunFolder

ROUNDS, RATE = 5, 1e-5
STEPS = (ROUNDS + 3) * UPDATES_IN_A_TURN
WINDOWS, WINDOW, CHATS, LONGEST_CHAT, LORA_RANK = 32, 1024, 16, 8192, 16
NO_DROPOUT = {f"{name}_pdrop": 0.0 for name in ("attn", "embd", "resid")}  # or the losses could not be compared
LLAMA_1B = {  # Llama 3.2's
    **{"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "tie_word_embeddings": True,
}


def prepare(folder):
    def save(name, config, tokenizer):
        torch.manual_seed(0)
        with torch.device("cuda"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)

    gpt2 = inputs.tokenizer(inputs.GPT2)
    save("gpt2", transformers.GPT2Config(**NO_DROPOUT), gpt2)
    save("distilgpt2", transformers.GPT2Config(n_layer=6, **NO_DROPOUT), gpt2)
    save("llama", transformers.LlamaConfig(**LLAMA_1B), inputs.tokenizer(inputs.SMOLLM2, chat_template=TEMPLATE))
    torch.cuda.empty_cache()
    (folder / "plays.txt").write_text(inputs.data(inputs.PLAYS).read_text() * 8)
    chats = inputs.data(inputs.CHATS).read_text().strip().split("\n")
    (folder / "chats.jsonl").write_text("\n".join(chats[: len(chats) // CHATS * CHATS]))


def experiment(recipe, keys):
    shared = {"data.valid_fraction": 0, "train.steps": STEPS, "train.lr": RATE, "train.schedule": "constant"}
    shared |= {"train.warmup": 0, "optimizer.weight_decay": 0, "checkpoints.every": "never"}
    shared |= {"runtime.log_level": "warning", "runtime.progress": "false"}
    return Experiment(*load_config(recipe, [f"{key}={value}" for key, value in (shared | keys).items()]))


def with_samerun(clock, folder, recipe, keys):
    """The recipe as the command runs it, with its logs, but in the order of the file."""
    built = experiment(recipe, keys)
    clock.wait_for_turn()
    trainer, train, _ = built.assembled(RunFolder(tempfile.mkdtemp(dir=folder)))
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: clock.tick(trainer.state.output["loss"]))
    trainer.fit(dataclasses.replace(train, shuffle=False))


def by_hand(clock, model, batches, loss_of):
    """It logs nothing, and never waits for the GPU. Its batches are ready and pinned."""
    clock.wait_for_turn()
    batches = [{name: each.pin_memory() for name, each in batch.items()} for batch in batches]
    optimizer = torch.optim.AdamW(model.cuda().train().parameters(), RATE, weight_decay=0, fused=True)
    for batch in batches:
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(**{name: each.cuda(non_blocking=True) for name, each in batch.items()})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.tick(loss.detach())


def windows_of(keys):
    windows = experiment("lm", keys).train.dataset
    return torch.tensor([windows[at][0].tokens for at in range(STEPS * WINDOWS)])


def with_a_compiled_loop(clock, keys):
    """One graph for the model and its loss, with the vocabulary padded to a multiple of 128."""
    model = transformers.AutoModelForCausalLM.from_pretrained(keys["model.name"], dtype=torch.float32)
    model.resize_token_embeddings(pad_to_multiple_of=128, mean_resizing=False)

    @torch.compile(fullgraph=True)
    def loss_of(tokens):
        trunk = model.transformer
        states = trunk.wte(tokens[:, :-1]) + trunk.wpe.weight
        for block in trunk.h:  # with no mask, attention is plainly causal and takes torch's fastest kernel
            states = block(states)
        logits = model.lm_head(trunk.ln_f(states))
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    by_hand(clock, model, [{"tokens": each} for each in windows_of(keys).split(WINDOWS)], loss_of)


def with_double_heads(clock, keys):
    built, size = experiment("dialogue", keys), keys["train.batch_size"]
    model, examples = as_double_heads(built.parts["model"]), built.train.dataset
    starts = itertools.islice(itertools.cycle(range(0, len(examples), size)), STEPS)
    batches = [padded([examples[at] for at in range(start, min(start + size, len(examples)))]) for start in starts]

    def loss_of(**batch):
        output = model(**batch, use_cache=False)
        return output.loss + output.mc_loss

    by_hand(clock, model, batches, loss_of)


def run_hugging_face(clock, make_trainer, arguments_class, folder, **arguments):
    """With no logs."""

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.tick(losses[-1])

    def remembering(*args, **kwargs):
        losses[:] = [training_step(*args, **kwargs)]
        return losses[-1]

    clock.wait_for_turn()
    shared = {"max_steps": STEPS, "learning_rate": RATE, "lr_scheduler_type": "constant", "optim": "adamw_torch_fused"}
    shared |= {"bf16": True, "train_sampling_strategy": "sequential", "save_strategy": "no", "report_to": []}
    shared |= {"logging_strategy": "no", "logging_nan_inf_filter": False, "disable_tqdm": True}
    trainer = make_trainer(arguments_class(tempfile.mkdtemp(dir=folder), **shared, **arguments))
    losses, training_step, trainer.training_step = [], trainer.training_step, remembering
    trainer.add_callback(Ticks())
    trainer.train()


def with_the_trainer(clock, folder, keys):
    model = transformers.AutoModelForCausalLM.from_pretrained(keys["model.name"], dtype=torch.float32)
    samples = [{"input_ids": each[:-1], "labels": each[:-1]} for each in windows_of(keys)]

    def make(arguments):
        return transformers.Trainer(model, arguments, train_dataset=samples)

    run_hugging_face(clock, make, transformers.TrainingArguments, folder, per_device_train_batch_size=WINDOWS)


def flash_attention(module, query, key, value, mask, cu_seq_lens_q, max_length_q, scaling, **_):
    """FlashAttention 2 as it is built into torch, in the place of the package that TRL's padding-free mode expects."""
    tensors = (each[0].transpose(0, 1).bfloat16() for each in (query, key, value))
    bounds = cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q
    return torch.ops.aten._flash_attention_forward(*tensors, *bounds, 0.0, True, False, scale=scaling)[0][None], None


def with_trl(clock, folder, has_lora):
    """Padding-free, with Liger's kernels and its own fused output layer, and without its default recomputing."""
    import datasets
    import peft
    import trl

    transformers.AttentionInterface.register("varlen", flash_attention)
    dtype = torch.bfloat16 if has_lora else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "llama", dtype=dtype, attn_implementation="varlen"
    )
    chats = datasets.Dataset.from_list(list(map(json.loads, (folder / "chats.jsonl").read_text().split("\n"))))
    lora = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")

    def make(arguments):
        return trl.SFTTrainer(model, arguments, train_dataset=chats, peft_config=lora if has_lora else None)

    options = {"padding_free": True, "use_liger_kernel": True, "gradient_checkpointing": False, "max_length": None}
    run_hugging_face(
        clock, make, trl.SFTConfig, folder, per_device_train_batch_size=CHATS, assistant_only_loss=True, **options
    )


def ours(folder, recipe, keys, *ways):
    changes = {
        "samerun, compiled": {"runtime.compile": "true"},
        "samerun, compiled, `deterministic=false`": {"runtime.compile": "true", "runtime.deterministic": "false"},
        "samerun at its defaults": {},
    }
    return {
        name: Contender(with_samerun, folder, recipe, keys | changes[name], compiles="compiled" in name)
        for name in (list(changes)[way] for way in ways)
    }


def lm(folder):
    keys = {"model.name": folder / "gpt2", "data.train": folder / "plays.txt", "train.batch_size": WINDOWS}
    yield (
        f"GPT-2 124M on {WINDOWS} windows of {WINDOW:,} tokens",
        {
            "A hand-written loop, fully compiled": Contender(with_a_compiled_loop, keys, compiles=True),
            "Hugging Face Trainer": Contender(with_the_trainer, folder, keys),
            **ours(folder, "lm", keys, 0, 1, 2),
        },
    )


def heads(folder):
    for size in (32, 4):
        keys = {"model.name": folder / "distilgpt2", "data.train": inputs.data(inputs.PERSONAS)}
        keys |= {"data.candidates": 2, "train.batch_size": size}
        stock = {"`GPT2DoubleHeadsModel`": Contender(with_double_heads, keys)}
        yield f"distilgpt2 on {size} examples with 2 candidates", stock | ours(folder, "dialogue", keys, 0)


def full(folder, has_lora=False):
    keys = {"model.name": folder / "llama", "data.train": folder / "chats.jsonl", "train.batch_size": CHATS}
    keys |= {"data.max_length": LONGEST_CHAT} | (
        {"model.lora.rank": LORA_RANK, "model.dtype": "bfloat16"} if has_lora else {}
    )
    theirs = {"TRL": Contender(with_trl, folder, has_lora)}
    yield f"Llama 1B{' with LoRA' * has_lora} on {CHATS} chats", theirs | ours(folder, "dialogue", keys, 0)


def lora(folder):
    return full(folder, has_lora=True)


def main(chosen, profiles):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SAMERUN_CACHE"] = scratch
        prepare(Path(scratch))
        # All load at once, and those of a stage then share the GPU's memory.
        stages = [
            [each for table in stage if table.__name__ in chosen for each in table(Path(scratch))]
            for stage in ((lm, heads), (full,), (lora,))
        ]
        failures = [run_stage(stage, profiles) for stage in stages]
    raise SystemExit("\n".join(itertools.chain(*failures)) or 0)


def run_stage(tables, profiles):
    """Returns what has failed, so that one table does not cost the others."""
    everyone, failures = [each for _, contenders in tables for each in contenders.values()], []
    try:
        warm_up(everyone)
        for title, contenders in tables:
            try:
                measure(title, contenders, profiles)
            except (SystemExit, ChildProcessError) as error:
                failures.append(f"{title}: {error}")
    finally:
        for each in everyone:
            each.stop()
    return failures


def measure(title, contenders, profiles):
    race(title, contenders, rounds=ROUNDS, unit="ms", tolerance=0.01, is_warm=True)
    print("\nPeak memory:", "; ".join(f"{name}: {each.peak:.1f} GB" for name, each in contenders.items()), flush=True)
    for name, each in contenders.items():
        if profiles:
            each(profiles / f"{title} - {name}.txt")
        each.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=["lm", "heads", "full", "lora"])
    parser.add_argument("--profile", type=Path, help="a folder for each contender's kernels by time")
    options = parser.parse_args()
    main(options.tables, options.profile)

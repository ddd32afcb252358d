"""`runtime.compile` in the language recipes: a few graphs for rows of every length, and the eager losses."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import talkers
import tiny_recipes
import torch
import toys
from processes import succeed
from ranks import on_ranks
from torch._dynamo.utils import counters

import samerun as sr
from samerun.modeling import loss
from samerun.parallel.compiling import compiled_for_any_length
from samerun.tracking.folder import RunFolder

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)]
DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)


def llama():
    return talkers.saved(template=talkers.TEMPLATE, num_key_value_heads=1)


def gpt2():
    return talkers.saved("GPT2", template=talkers.TEMPLATE, **DROPOUT)


RUNS = {
    "lm": lambda: ["lm", tiny_recipes.documents(30), gpt2(), "data.max_length=50", "runtime.micro_batch_size=2"],
    "chats": lambda: ["dialogue", tiny_recipes.chats(12), llama(), "model.label_smoothing=0.1"],
    "candidates": lambda: ["dialogue", tiny_recipes.chats(12), gpt2(), "data.candidates=3"],
    "candidates, as on a GPU": lambda: ["dialogue", tiny_recipes.chats(12), llama(), "data.candidates=2"],
    "LoRA, recomputed": lambda: [
        "dialogue",
        tiny_recipes.chats(12),
        llama(),
        "model.lora.rank=2",
        "runtime.recompute=true",
    ],
}


@pytest.fixture
def backend(request, monkeypatch):
    """torch's own compiler takes minutes. The quick one traces both passes as that does, and generates no code."""
    torch.compiler.reset()
    counters.clear()
    loss._compiled_softmax.cache_clear()
    if (name := getattr(request, "param", "aot_eager")) != "inductor":
        real = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function, options, **rest: real(function, backend=name, **rest))
    yield
    loss._compiled_softmax.cache_clear()


def fit(run, recipe, *words):
    """The number of graphs after each update, and the lengths of the rows."""
    trainer, train, valid = talkers.experiment(*words, recipe=recipe).assembled(RunFolder(run))
    graphs, lengths = [], set()

    def note():
        graphs.append(counters["stats"]["unique_graphs"])
        lengths.update(len(each.data.rows[0].tokens) for each in trainer.state.global_batch.micro_batches)

    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, note)
    trainer.fit(train, valid)
    return graphs, lengths


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize(
    "name", [each if each in ("lm", "candidates") else pytest.param(each, marks=pytest.mark.long) for each in RUNS]
)
def test_thirty_updates_of_many_shapes_share_a_few_graphs_and_give_the_eager_losses(name, backend, caplog, request):
    if "as on a GPU" in name:
        request.getfixturevalue("kernel_on_cpu")(is_lower_right=True)
    words = [*RUNS[name](), "train.steps=30", "train.batch_size=3", "train.lr=0.003"]
    fit("eager", *words)
    graphs, lengths = fit("compiled", *words, "runtime.compile=true")
    assert len(lengths) >= 3
    # A block and the loss. Under LoRA the first block is another, since its input needs no gradient.
    assert graphs == [3 if "LoRA" in name else 2] * 30
    assert not counters["graph_break"]
    assert "uncompiled" not in caplog.text
    for curve in ("train/loss", "train/grad_norm", "valid/loss"):
        assert toys.curve("compiled", curve) == pytest.approx(toys.curve("eager", curve), rel=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
def test_a_compiled_run_resumes_bit_identical_and_can_be_sharded_and_recomputed(backend, monkeypatch):
    words = ["train", *RUNS["candidates"](), "runtime.compile=true", "train.steps=6", "checkpoints.every=2"]
    words += ["train.batch_size=5", "runtime.micro_batch_size=2", "optimizer.name=sgd", "train.lr=0.1"]
    toys.assert_a_kill_changes_nothing(words, monkeypatch, 5)
    outcome = succeed(*words, "run_dir=two", "runtime.shard=true", "runtime.recompute=true", "--procs", 2)
    assert "uncompiled" not in outcome.err
    torch.testing.assert_close(toys.weights("two"), toys.weights("whole"), rtol=0, atol=1e-6)


def test_blocks_that_are_gathered_in_bf16_share_a_graph_too(backend):
    words = [*RUNS["chats"](), "train.steps=3", "runtime.mixed_precision=bf16"]
    fit("one", *words)
    by_rank = on_ranks(2, lambda: fit("two", *words, "runtime.compile=true", "runtime.shard=true")[0])
    assert by_rank == [[2] * 3] * 2
    assert toys.curve("two", "train/loss") == pytest.approx(toys.curve("one", "train/loss"), rel=1e-3)


@pytest.mark.long
def test_the_generated_code_does_not_depend_on_the_first_length(monkeypatch):
    def kernels(length):
        script = (
            "import torch; from samerun.parallel.compiling import compiled_for_any_length as compiled\n"
            f"compiled(lambda x: x.sin().sum(0), lambda x: [(x, 0)], 'it')(torch.ones({length}, 3))"
        )
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path(str(length)).absolute()))
        subprocess.run([sys.executable, "-c", script], check=True)
        (wrapper,) = (text for path in Path(str(length)).rglob("*.py") if "def call(" in (text := path.read_text()))
        return re.sub(r"# .*", "", wrapper)

    assert kernels(5) == kernels(3000)


def test_what_cannot_be_one_graph_runs_uncompiled_with_one_warning(backend, caplog):
    def branching(x):
        return x + 1 if x.sum() > 0 else x - 1

    function = compiled_for_any_length(branching, lambda x: [(x, 0)], "A branching block")
    assert [function(torch.tensor(each)).tolist() for each in ([1, 2], [-1, -2, 0], [5])] == [[2, 3], [-2, -3, -1], [6]]
    assert caplog.text.count("A branching block runs uncompiled") == 1


def test_a_branch_on_the_length_is_taken_as_it_is_written(backend, caplog):
    function = compiled_for_any_length(lambda x: x + 1 if len(x) > 1000 else x * 1, lambda x: [(x, 0)], "A block")
    assert [function(torch.zeros(length))[0] for length in (2000, 5)] == [1, 0]
    graphs = counters["stats"]["unique_graphs"]
    assert [function(torch.zeros(length))[0] for length in (1001, 1000, 9000)] == [1, 0, 1]
    assert (counters["stats"]["unique_graphs"], "uncompiled" in caplog.text) == (graphs, False)
    function = compiled_for_any_length(lambda x: x + 1 if len(x) > 100 else x * 1, lambda x: [(x, 0)], "A block")
    assert [function(torch.zeros(length))[0] for length in (200, 5, 200)] == [1, 0, 1]
    assert "A block runs uncompiled from here on, so a resumed run will match only to rounding" in caplog.text


def test_a_model_that_takes_no_packed_rows_is_not_compiled_for_each_shape(backend, caplog):
    words = [tiny_recipes.chats(5), talkers.saved("T5"), "train.steps=2", "runtime.compile=true"]
    assert fit("run", "dialogue", *words)[0] == [1, 1]  # the loss
    assert "leaves T5ForConditionalGeneration uncompiled" in caplog.text

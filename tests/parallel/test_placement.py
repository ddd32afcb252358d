"""Putting models of all kinds on a layout, and refusing what cannot work."""

import copy
import functools
import pickle

import pytest
import tagging
import torch
import toys
import transformers
from ranks import on_each_layout, on_layout, on_ranks, runtime
from tagging import assert_close, sentences
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import samerun as sr
from samerun.parallel import shards
from samerun.parallel.blocks import find_blocks


def assert_all_alike(work, layouts):
    """`work(layout)` trains in the folder of that name."""
    results = on_each_layout(work, ["one", *layouts])
    for layout in layouts:
        assert_close(toys.weights(layout), toys.weights("one"))
    return results


def language_model(kind="Llama", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{kind}Config")(vocab_size=10, num_hidden_layers=2, head_dim=4, **sizes | options)
    sr.seed(0)
    return getattr(transformers, f"{kind}ForCausalLM")(config).double()


def texts(count):
    words, labels = sentences(count)
    return {"input_ids": words, "labels": labels}


def fit_language_model(model, chosen, run, **start):
    trainer = sr.Trainer(
        model, torch.optim.SGD(model.parameters(), lr=0.1), batch_size=5, epochs=1, runtime=chosen, run_dir=run
    )
    trainer.fit(texts(11), texts(3), **start)
    return trainer


def exported(kind, run):
    return getattr(transformers, f"{kind}ForCausalLM").from_pretrained(f"{run}/model")


@pytest.mark.parametrize(
    ("kind", "tied", "layouts"),
    [
        ("Llama", False, ["sum2", "fsdp2", "tensor2"]),
        ("Qwen3", True, ["ddp2", "tensor2-fsdp2"]),
        pytest.param("Llama", False, ["ddp2", "tensor2-fsdp2"], marks=pytest.mark.long),
        pytest.param("Qwen3", True, ["sum2", "fsdp2", "tensor2"], marks=pytest.mark.long),
    ],
)
def test_a_transformers_model_is_split_by_its_own_plan_recomputes_and_generates(kind, tied, layouts):
    def work(layout):
        model = language_model(kind, tie_word_embeddings=tied)
        trainer = fit_language_model(
            model, runtime(layout, tensor_plan=None, recompute=layout != "one", eval_batch_size=1), layout
        )

        def generate(model, words):  # as many tokens as its first word says
            return model.generate(words, max_new_tokens=int(words[0, 0]) + 1, do_sample=False, pad_token_id=0).tolist()

        query = model.model.layers[0].self_attn.q_proj.weight
        return trainer.predict(texts(3)["input_ids"], generate), shards.local(query).numel()

    results = on_each_layout(work, ["one", *layouts])
    for layout in layouts:
        by_rank = results[layout]
        assert by_rank[0][1] == {"fsdp2": 128, "tensor2": 128, "tensor2-fsdp2": 64}.get(layout, 256)
        assert by_rank[-1][0] == results["one"][0][0]
        # Its norms and its loss are in float32, whatever the weights are.
        torch.testing.assert_close(
            exported(kind, layout).state_dict(), exported(kind, "one").state_dict(), rtol=0, atol=1e-6
        )
        assert exported(kind, layout).config.architectures == [f"{kind}ForCausalLM"]


def test_a_transformers_model_on_the_meta_device_is_initialised_as_it_would_be_or_takes_pretrained_weights():
    language_model(tie_word_embeddings=True).save_pretrained("pretrained")
    fit_language_model(language_model(tie_word_embeddings=True), runtime("one"), "usual")

    def work(layout):
        for start in ({}, {"init_from": "pretrained"}):
            with torch.device("meta"):
                model = language_model(tie_word_embeddings=True)
            fit_language_model(model, runtime(layout, tensor_plan=None), f"{layout}/{len(start)}", **start)

    for layout in on_each_layout(work, ["one", "tensor2-fsdp2"]):
        for run, reference in ((f"{layout}/0", "one/0"), (f"{layout}/1", "usual")):
            torch.testing.assert_close(toys.weights(run), toys.weights(reference), rtol=0, atol=1e-6)
    assert toys.weights("one/0")["model.layers.1.mlp.up_proj.weight"].std() == pytest.approx(0.02, rel=0.2)


def test_a_meta_model_never_has_more_than_one_whole_block_and_its_ties_hold():
    def work():
        most = []

        class Watched(tagging.Tagger):
            def reset_parameters(self):
                super().reset_parameters()
                most.append(sum(not block.up.weight.is_meta for block in self.blocks))

        with torch.device("meta"):
            model = Watched()
        tagging.trainer(runtime("fsdp2"), model=model)
        first, second = (shards.local(block.up.weight) for block in model.blocks[:2])
        return max(most), first.shape, torch.equal(first, second), model.head.weight is model.embed.weight

    assert on_ranks(2, work) == [(1, (6, 6), False, True)] * 2


def test_a_meta_parameter_that_nothing_initialises_is_named():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model.gain = nn.Parameter(torch.ones(2))
    with pytest.raises(sr.ConfigError, match="nothing gives values to gain"):
        sr.Trainer(model, loss_fn=nn.MSELoss())


class Odd(nn.Module):
    """A sparse table, a layer that is called twice, blocks that are called out of order, and two types."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4, sparse=True).double()
        self.layers = nn.ModuleList(nn.Linear(4, 4).double() for _ in range(3))
        self.layers[2].constant = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, words):
        hidden = self.table(words)
        with torch.no_grad():
            offset = self.layers[1](hidden)
        for number in (2, 0, 2, 1):
            hidden = self.layers[number](hidden).tanh_() + offset
        return hidden


def test_sparse_gradients_repeated_layers_and_parameters_outside_the_model_need_no_flag():
    def work(layout):
        sr.seed(sr.rank())
        model, gain = Odd(), nn.Parameter(torch.rand(4, dtype=torch.float64))
        optimizer = torch.optim.SGD([*model.parameters(), gain], lr=0.3)
        options = {"batch_size": 5, "epochs": 2, "max_grad_norm": 0.1, "runtime": runtime(layout), "run_dir": layout}
        sr.Trainer(model, optimizer, step_fn=lambda model, x: (model(x) * gain).square().mean(), **options).fit(
            sentences(11)[0]
        )
        return gain.detach()

    results = assert_all_alike(work, ["sum3", "ddp3", "fsdp3"])
    assert_close([*results["sum3"], *results["ddp3"], *results["fsdp3"]], [results["one"][0]] * 9)


@pytest.mark.long
def test_the_optimizer_keeps_its_groups_and_state_and_a_plan_may_hold_torchs_styles():
    def work(layout):
        model = tagging.tagger()
        optimizer = tagging.adamw(model)
        tagging.step(model, sentences(4))["loss"]["size"].backward()  # a trial before the Trainer
        optimizer.step()
        groups = list(optimizer.param_groups)
        plan = {"blocks.[02].up": ColwiseParallel(), "blocks.[02].down": RowwiseParallel()}
        tagging.trainer(runtime(layout, tensor_plan=plan), layout, model, lambda _: optimizer).fit(sentences(22))
        assert list(map(id, optimizer.param_groups)) == list(map(id, groups))
        assert {id(each) for group in groups for each in group["params"]} == set(map(id, model.parameters()))
        assert type(model) is tagging.Tagger

    assert_all_alike(work, ["fsdp2", "tensor2", "tensor2-fsdp2"])


def test_a_split_model_takes_whole_weights_a_second_trainer_and_a_rate_sweep():
    def work(layout):
        model = tagging.tagger()
        trainer = tagging.trainer(runtime(layout), layout, model, handlers=[sr.handlers.Ema(0.9)])
        sweep = trainer.find_lr(sentences(22), start=1e-3, steps=14)
        trainer.fit(sentences(22))
        model.load_state_dict(tagging.tagger(seed=5).state_dict())
        again = tagging.trainer(runtime(layout), model=model)
        return sweep.losses, trainer.evaluate(sentences(5))["loss"], again.evaluate(sentences(5))["loss"]

    results = assert_all_alike(work, ["fsdp2", "tensor2"])
    expected = tagging.trainer(runtime("one"), model=tagging.tagger(seed=5)).evaluate(sentences(5))["loss"]
    for by_rank in results.values():
        assert_close(by_rank[-1], (results["one"][0][0], expected, expected))


def test_an_optimizer_that_was_built_before_the_first_trainer_works_in_the_second():
    def work(layout):
        model = tagging.tagger()
        optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.blocks[2], model)]
        for optimizer, run in zip(optimizers, (None, layout), strict=True):
            tagging.trainer(runtime(layout), run, model, lambda _, optimizer=optimizer: optimizer).fit(sentences(8))

    assert_all_alike(work, ["fsdp2", "tensor2"])


def test_a_gradient_penalty_works_under_sharding_in_evaluation_and_in_training():
    def step(model, batch):
        with torch.enable_grad():
            x = batch[0].requires_grad_()
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    def work(layout):
        data, found = toys.points(9, dtype=torch.float64), []
        for run in (None, layout):
            trainer = toys.trainer(run, toys.plain_net(torch.float64), step_fn=step, runtime=runtime(layout))
            found.append(trainer.fit(data).output["loss"] if run else trainer.evaluate(data)["loss"])
        return found

    assert_all_alike(work, ["fsdp2", "hybrid4"])


def test_registered_state_that_is_sharded_is_saved_and_comes_back_on_another_layout():
    class Total:
        def __init__(self, model):
            self.model, self.value = model, torch.zeros_like(model.embed.weight)

        def add(self):
            self.value = self.value + self.model.embed.weight.detach()

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, saved):
            self.value = saved["value"]

    def work(layout, run, epochs):
        trainer = tagging.trainer(runtime(layout), run, epochs=epochs)
        trainer.register("total", total := Total(trainer.model))
        trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, total.add)
        trainer.fit(sentences(22))
        return total.value.full_tensor() if layout != "one" else total.value

    on_layout("fsdp2", lambda: work("fsdp2", "run", 1))
    assert_close(on_layout("fsdp3", lambda: work("fsdp3", "run", 2))[0], work("one", None, 2))


def test_recomputing_keeps_less_and_changes_no_bit_with_dropout_and_batch_norm():
    def fit(recompute):
        sr.seed(0)
        layers = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Tanh()) for _ in range(3)]
        model, kept = nn.Sequential(*layers, nn.Linear(4, 3)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(1) or tensor, lambda tensor: tensor):
            toys.trainer(str(recompute), model, runtime=runtime("one", recompute=recompute)).fit(toys.Noisy(40))
        pickle.dumps(copy.deepcopy(model))
        return len(kept)

    assert fit(True) < fit(False) / 2
    toys.assert_same_run("True", "False")


def test_recomputing_a_block_that_changes_its_input_names_the_fix():
    blocks = [nn.Sequential(nn.LeakyReLU(inplace=True), nn.Linear(4, 4)) for _ in range(3)]
    trainer = toys.trainer(None, nn.Sequential(nn.Linear(4, 4), *blocks), runtime=runtime("one", recompute=True))
    with pytest.raises(RuntimeError, match="Set inplace=False"):
        trainer.fit(toys.Noisy(8))


@pytest.mark.long
def test_compiled_blocks_can_be_sharded_and_recomputed():
    def work(layout):
        sr.seed(0)
        model = nn.Sequential(*(tagging.Block(0.2) for _ in range(2))).double()
        chosen = runtime(layout, micro_batch_size=2, compile=layout != "one", recompute=layout == "fsdp2")
        data = torch.randn(8, 6, dtype=torch.float64), torch.arange(8) % 6
        toys.trainer(layout, model, runtime=chosen, epochs=2, batch_size=4).fit(data)

    assert_all_alike(work, ["ddp2", "fsdp2"])


@pytest.mark.parametrize("layout", ["sum2", "ddp2", "fsdp2"])
def test_auto_finds_a_size_that_fits_on_every_rank_before_the_first_update_and_remembers_it(layout):
    def work(epochs):
        sizes = []

        def refuse(module, inputs):
            sizes.append(len(inputs[0]))
            if sr.rank() == 1 and len(inputs[0]) > 1:
                raise torch.OutOfMemoryError("out of memory")

        model = tagging.tagger()
        model.blocks[2].up.register_forward_pre_hook(refuse)
        tagging.trainer(runtime(layout, micro_batch_size="auto"), "run", model, epochs=epochs).fit(
            sentences(22), sentences(5)
        )
        return sizes

    assert on_ranks(2, functools.partial(work, 1))[0][:5] == [4, 4, 2, 2, 1]
    assert set(on_ranks(2, functools.partial(work, 2))[0]) == {1}
    tagging.trainer(runtime("one"), "one").fit(sentences(22))
    assert_close(toys.weights("run"), toys.weights("one"))


def test_a_layout_that_cannot_work_is_refused_on_every_rank_with_the_fix():
    def build(model=None, **options):
        return tagging.trainer(sr.Runtime(device="cpu", **options), model=model)

    def reach_into_a_block(use):
        def step(model, batch):
            return tagging.step(model, batch)["loss"]["size"] + use(model.blocks[0].up)

        tagging.trainer(runtime("fsdp2"), step_fn=step, count_fn=None).fit(sentences(8))

    def use_a_parameter_from_before():
        model = tagging.tagger()
        weight = model.embed.weight
        tagging.trainer(runtime("fsdp2"), model=model, step_fn=lambda *_: weight.sum(), count_fn=None).fit(sentences(8))

    def hooked():
        model = tagging.tagger()
        model.temperature.register_hook(lambda gradient: gradient)
        return model

    def with_a_new_head():
        model = build(shard=True).model
        model.head = nn.Linear(6, 7)
        return model

    def fit_with_a_slope_between_split_layers():
        model = nn.Sequential(nn.Linear(4, 8), nn.PReLU(), nn.Linear(8, 3))
        plan = {"0": "colwise", "2": "rowwise"}
        toys.trainer(None, model, runtime=runtime("tensor2", tensor_plan=plan)).fit(toys.points(8))

    def fit_with_a_buffer_that_grows():
        model = toys.plain_net()
        model.register_buffer("cache", torch.zeros(1))
        model.register_forward_hook(lambda model, x, y: setattr(model, "cache", torch.zeros(len(y))))
        toys.trainer(None, model, runtime=runtime("ddp2")).fit(toys.points(7))

    def split_by_rank(data):
        return torch.utils.data.random_split(data, [8, 4], torch.Generator().manual_seed(sr.rank()))[0]

    split = functools.partial(build, tensor_parallel=2)
    cases = {
        "multiple of 4 processes, and this run has 2": lambda: build(tensor_parallel=4),
        r"shard_size=3 does not divide the 2 .* one of \[1, 2\]": lambda: build(shard_size=3),
        "the model brings no plan": split,
        "Did you mean 'blocks.0.up'": lambda: split(tensor_plan={"block.0.up": "colwise"}),
        "Did you mean 'colwise'": lambda: split(tensor_plan={"blocks.0.up": "columnwise"}),
        "untie embed.weight and head.weight": lambda: split(tensor_plan={"head": "colwise"}),
        "it is a torch.*LayerNorm": lambda: split(tensor_plan={"blocks.*.norm": "colwise"}),
        "its 1 features do not divide": lambda: split(tensor_plan={"never_used": "colwise"}),
        "num_key_value_heads=1": lambda: split(model=language_model(num_key_value_heads=1)),
        "Pass the plain model": lambda: build(nn.parallel.DistributedDataParallel(tagging.tagger())),
        "lazy parameters": lambda: sr.Trainer(nn.LazyLinear(3), loss_fn=nn.MSELoss()),
        "differ in the model: model.weight is .*1, 1.* on rank 0": lambda: sr.Trainer(
            nn.Linear(1, 1 + sr.rank()), loss_fn=nn.MSELoss()
        ),
        "seed is 0 on rank 0, and 1 on rank 1": lambda: tagging.trainer(runtime("ddp2"), seed=sr.rank()).fit(
            sentences(8)
        ),
        "data_length is 8 on rank 0, and 9": lambda: build().fit(sentences(8 + sr.rank())),
        "run_dir is '0' on rank 0": lambda: tagging.trainer(runtime("ddp2"), str(sr.rank())).fit(sentences(8)),
        "training data is '.{8}' on rank 0": lambda: toys.trainer().fit(split_by_rank(toys.Noisy(12))),
        "call sr.seed": lambda: toys.trainer().fit(toys.points(8, seed=sr.rank())),
        "uses embed.weight as it was before": use_a_parameter_from_before,
        "temperature has a gradient hook": lambda: build(hooked(), shard=True),
        "given other parameters": lambda: build(with_a_new_head(), shard=True),
        "1.weight sees only a part of the features": fit_with_a_slope_between_split_layers,
        r"cache is \[4\] on rank 0, and \[3\]": fit_with_a_buffer_that_grows,
        "has max_norm": lambda: build(nn.Embedding(3, 2, max_norm=1.0)),
        "Adafactor cannot": lambda: tagging.trainer(
            runtime("fsdp2"), optimizer=lambda model: torch.optim.Adafactor(model.parameters())
        ),
        "has split this model as 2 shards": lambda: build(build(shard=True).model),
        "has its weights only while": lambda: reach_into_a_block(lambda layer: layer.weight.full_tensor().sum()),
        "uses one at another time": lambda: reach_into_a_block(lambda layer: layer.weight.square().sum()),
        "_no_split_modules": lambda: reach_into_a_block(lambda layer: layer(torch.ones(6).double()).sum()),
    }

    def work():
        for message, attempt in cases.items():
            with pytest.raises((sr.ConfigError, RuntimeError), match=message):
                attempt()

    on_ranks(2, work)


def test_a_run_folder_that_the_hosts_do_not_share_is_refused(tmp_path, monkeypatch):
    def work():
        (tmp_path / str(sr.rank())).mkdir()
        monkeypatch.chdir(str(sr.rank()))
        with pytest.raises(sr.ConfigError, match="file system that all hosts share"):
            tagging.trainer(runtime("ddp2"), "run").fit(sentences(8))

    on_ranks(2, work)


def test_blocks_are_the_outermost_repeated_layers_unless_the_model_names_them():
    def layer():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2))

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 1, 2), 2, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(3, 2), encoder, nn.ModuleList([nn.ModuleList([layer(), layer()])]), nn.ReLU())
    assert list(find_blocks(model)) == ["0", "1.layers.0", "1.layers.1", "2.0.0", "2.0.1"]
    model._no_split_modules = ["TransformerEncoder"]
    assert list(find_blocks(model)) == ["1"]
    assert list(find_blocks(nn.ModuleDict({"inner": language_model()}))) == [
        f"inner.model.layers.{n}" for n in range(2)
    ]

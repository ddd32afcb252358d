"""`deterministic="auto"` and `mixed_precision="auto"`, as far as a CPU can show them. tests/gpu has the rest."""

import warnings

import pytest
import talkers
import tiny_recipes
import torch
import toys
import yaml
from processes import succeed
from torch.utils._python_dispatch import TorchDispatchMode

import samerun as sr
from samerun.base import determinism
from samerun.tracking.folder import RunFolder
from samerun.training import executor

A_GPU = torch.device("cuda")  # only its type is looked at

# From the documentation of torch.use_deterministic_algorithms: what has no deterministic CUDA kernel.
WITHOUT_A_KERNEL = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("max_pool3d_with_indices_backward", "adaptive_max_pool2d_backward", "fractional_max_pool2d_backward"),
    *("max_unpool2d", "upsample_linear1d_backward", "upsample_bicubic2d_backward", "upsample_trilinear3d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "nll_loss2d_forward", "_ctc_loss_backward"),
    *("put_", "histc", "bincount", "median", "grid_sampler_2d_backward", "scatter_reduce"),
}


def refusing():
    """The one operation that has no deterministic kernel on a CPU either."""
    return torch.zeros(2).put_(torch.tensor([0]), torch.tensor([1.0]))


def switches():
    return (
        torch.get_deterministic_debug_mode(),
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.cudnn_sdp_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
    )


@pytest.mark.parametrize("action", ["ignore", "error"])
def test_auto_runs_such_an_operation_and_names_it_once_whatever_becomes_of_other_warnings(action, caplog, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before, reported = switches(), set()
    for _ in range(2):
        with warnings.catch_warnings(action=action), determinism.deterministic_kernels("auto", A_GPU, reported):
            assert switches() == (1, False, False, False)
            assert refusing().tolist() == refusing().tolist() == [1, 0]
    assert switches() == before
    assert [each.message.split(",")[0] for each in caplog.records] == [
        "put_ has no deterministic kernel on this device"
    ]


def test_auto_passes_other_warnings_on():
    with pytest.warns(UserWarning, match="unrelated"), determinism.deterministic_kernels("auto", A_GPU, set()):
        warnings.warn("unrelated", stacklevel=1)


def test_auto_does_not_relax_what_a_script_has_made_strict():
    with determinism.deterministic_kernels(True, A_GPU, set()):
        with determinism.deterministic_kernels("auto", A_GPU, set()), pytest.raises(RuntimeError, match="put_"):
            refusing()
        assert torch.get_deterministic_debug_mode() == 2


def test_a_kernel_that_is_called_strictly_refuses_and_leaves_the_mode_as_it_was():
    kernel, keys = torch.library.get_kernel("aten::put_", "CPU"), torch.DispatchKeySet(torch.DispatchKey.CPU)
    with determinism.deterministic_kernels("auto", A_GPU, set()):
        with pytest.raises(RuntimeError, match="put_"):
            determinism._call_strictly(kernel, keys, torch.zeros(2), torch.tensor([0]), torch.tensor([1.0]))
        assert torch.get_deterministic_debug_mode() == 1


def test_on_a_cpu_auto_changes_nothing_and_true_refuses(caplog):
    seen = set()
    runtime = sr.Runtime(mixed_precision="auto")
    toys.stepping(
        lambda _: (refusing(), seen.add((switches(), torch.is_autocast_enabled("cpu")))), runtime=runtime
    ).fit(toys.points(8))
    assert seen == {(switches(), False)}
    assert "deterministic" not in caplog.text
    with pytest.raises(RuntimeError, match="put_"):
        toys.stepping(lambda _: refusing(), runtime=sr.Runtime(deterministic=True)).fit(toys.points(8))
    with pytest.raises(sr.ConfigError, match='True, False or "auto"'):
        sr.Runtime(deterministic="yes")


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_auto_resumes_in_the_precision_that_the_run_had(precision, monkeypatch, caplog):
    def make(run, **options):
        return toys.trainer(run, runtime=sr.Runtime(**options))

    make("whole", mixed_precision=precision, deterministic=False).fit(toys.Noisy(40))
    toys.paused_at(make("cut", mixed_precision=precision, deterministic=False), 7).fit(toys.Noisy(40))
    monkeypatch.setattr(executor, "_best_precision", lambda layout: None if precision == "bf16" else "bf16")
    make("cut", mixed_precision="auto").fit(toys.Noisy(40))
    toys.assert_same_run("cut", "whole")
    assert "last bits" not in caplog.text
    assert toys.record("cut")["starts"][-1]["layout"]["deterministic"] is False


def test_a_run_that_began_under_the_former_defaults_keeps_them_and_its_folder(monkeypatch):
    words = ["train", "dialogue", talkers.saved(), talkers.echoes(), "train.steps=3"]
    succeed(
        *words, "runtime.deterministic=false", "runtime.mixed_precision=null", "handlers.time_limit.limit=0.001 seconds"
    )
    run = RunFolder("runs/latest").path.resolve()
    monkeypatch.setattr(executor, "_best_precision", lambda layout: "bf16")
    assert "last bits" not in succeed(*words).err
    first, second = (each["layout"] for each in toys.record(run)["starts"])
    assert (first, toys.record(run)["status"]) == (second, "finished")
    runtime = yaml.safe_load((run / "config.yaml").read_text())["runtime"]
    assert (runtime["deterministic"], runtime["mixed_precision"]) == (False, None)


@pytest.mark.parametrize("name", tiny_recipes.WORDS)
def test_a_recipe_uses_no_operation_that_lacks_a_deterministic_cuda_kernel(name):
    used = set()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            used.add(operation.overloadpacket.__name__)
            return operation(*args, **(kwargs or {}))

    recipe, *words = tiny_recipes.WORDS[name]()
    experiment = talkers.experiment(*words, "train.steps=1", "train.batch_size=2", recipe=recipe)
    assert experiment.config.runtime.mixed_precision == ("auto" if name in tiny_recipes.PRETRAINED else None)
    trainer, train, valid = experiment.assembled(None, debug=True)
    with Noting():
        trainer.fit(train, valid)
    assert any(each.endswith("_backward") for each in used)
    # transformers counts each expert's tokens with histc. On a GPU it gives that integers, which have a kernel.
    assert used & WITHOUT_A_KERNEL == ({"histc"} if "experts" in name else set())


def test_frozen_weights_in_float16_are_not_computed_with_in_bf16():
    words = [talkers.saved(), talkers.echoes(), "model.lora.rank=2", "model.dtype=float16"]
    assert talkers.experiment(*words).config.runtime.mixed_precision is None
    with pytest.raises(sr.ConfigError, match="different half precisions"):
        talkers.experiment(*words, "runtime.mixed_precision=auto")

import subprocess
import sys
from pathlib import Path

import pytest
import tagging
import torch
import toys

import samerun as sr

ACCELERATORS = [
    pytest.param(name, marks=[pytest.mark.gpu, pytest.mark.skipif(not present, reason=f"there is no {name} device")])
    for name, present in [("cuda", torch.cuda.device_count()), ("mps", torch.backends.mps.is_available())]
]


@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", *ACCELERATORS])
def test_a_deterministic_run_resumes_bit_identical_on_each_device(device, precision):
    def make(run_dir):
        runtime = sr.Runtime(device=device, mixed_precision=precision, deterministic=True, micro_batch_size=4)
        options = {"metrics": {"accuracy": sr.metrics.Accuracy()}, "handlers": [sr.handlers.Ema(0.5)]}
        trainer = toys.trainer(run_dir, runtime=runtime, max_grad_norm=1.0, **options)
        sr.metrics.ConfusionMatrix().attach(trainer, "confusion")
        return trainer

    data = torch.utils.data.DataLoader(toys.Noisy(40), shuffle=True)
    make("whole").fit(data, data)
    toys.paused_at(make("cut"), 7).fit(data, data)
    make("cut").fit(data, data)
    toys.assert_same_run("whole", "cut")
    assert toys.record("cut")["seconds"].keys() >= {"forward", "backward", "optimizer", "ema"}
    assert make(None).predict(data).device.type == "cpu"
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize("layout", ["ddp2", "fsdp2", "tensor2"])
def test_two_gpus_give_the_run_of_a_plain_loop(layout, monkeypatch):
    fit = (
        f"tagging.trainer(ranks.runtime({layout!r}, device='cuda'), 'run').fit(tagging.in_order(tagging.sentences(22)))"
    )
    Path("script.py").write_text(f"import ranks, tagging\n{fit}\n")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "script.py"], check=True
    )
    tagging.assert_close(toys.weights("run"), dict(tagging.by_hand(tagging.sentences(22))[0]))

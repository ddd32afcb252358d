import pytest
import torch
import torch.distributed as dist
import toys
from processes import Child

import samerun as sr
from samerun.parallel.layout import Layout


def test_every_rank_gathers_all_shares_in_rank_order(tmp_path):
    def work(rank):
        dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 3), rank=rank, world_size=3)
        layout = Layout(torch.device("cpu"), rank, 3)
        print(layout.gather([number for number, _ in layout.deal(4, None)]))
        dist.barrier()

    assert [child.wait().out.splitlines()[-1] for child in [Child(work, rank) for rank in range(3)]] == ["[0, 1]"] * 3


def test_a_launch_on_many_processes_is_refused_rather_than_run_many_times(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(sr.ConfigError, match="one of 2"):
        toys.trainer()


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

"""`make test-gpu`: our read-only code and the smoother, on whatever GPU is here. It sets no limit."""

import json
import statistics
import subprocess
import sys
import time
from contextlib import closing

import pytest
import torch

from slurm_power.gpu.driver import MAX_SILENCE_S, Driver
from slurm_power.job.hang import NodeReading, choose_gpus, gpu_state
from slurm_power.job.smoother import Smoother

FIELDS = ("uuid", "power.min_limit", "power.max_limit", "power.limit", "enforced.power.limit")


def nvidia_smi():
    argv = ["nvidia-smi", f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(argv, text=True).splitlines())
    return {uuid: [float(watts) for watts in figures] for uuid, *figures in rows}


@pytest.fixture
def read():
    """The GPU that PyTorch uses."""
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    with closing(Driver(None, 30, start_wait_s=MAX_SILENCE_S)) as driver:
        yield lambda: next(gpu for gpu in driver.read(with_clocks=True) if gpu.uuid == uuid)


def test_doctor_agrees_with_nvidia_smi_would_drain_nothing_and_changes_no_limit():
    before = nvidia_smi()
    argv = [sys.executable, "-m", "slurm_power", "doctor", "--hardware", "--json"]
    checks = json.loads(subprocess.run(argv, stdout=subprocess.PIPE).stdout)["checks"]
    print(*(check["message"] for check in checks), sep="\n")
    ours = {c["uuid"]: [c["min_w"], c["max_w"], c["limit_w"], c["enforced_w"]] for c in checks if "uuid" in c}
    assert ours == {uuid: pytest.approx(figures, abs=1) for uuid, figures in before.items()}
    assert [check for check in checks if check["level"] == "fault" and "code" in check] == []
    assert nvidia_smi() == before


def test_under_load_the_energy_counter_follows_the_draw(read):
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    readings, until_s = [], time.monotonic() + 7
    while time.monotonic() < until_s:
        for _ in range(50):
            matrix @ matrix
        readings.append((read(), time.monotonic()))
        torch.cuda.synchronize()
    steady = [(gpu, at_s) for gpu, at_s in readings if at_s > until_s - 5]
    (first, from_s), (last, to_s) = steady[0], steady[-1]
    draw_w = statistics.mean(gpu.draw_w for gpu, _ in steady)
    assert (last.energy_j - first.energy_j) / (to_s - from_s) == pytest.approx(draw_w, rel=0.1)
    assert last.clocks.utilization > 50


@pytest.mark.parametrize(("work", "state"), [("spin", "idle"), ("products", "busy")])
def test_the_wrapper_takes_a_kernel_that_only_spins_for_no_work(read, work, state):
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    step = {"spin": lambda: torch.cuda._sleep(3 * 10**6), "products": lambda: matrix @ matrix}[work]
    readings = []
    for _ in range(2):
        for _ in range(3000):  # some seconds of either, and the queue is still full at the reading
            step()
        readings.append(NodeReading(at_s=time.monotonic(), gpus=choose_gpus([read()], None)))
    torch.cuda.synchronize()
    print(readings)
    assert readings[1].gpus[0].utilization > 90
    assert gpu_state(*readings, {}) == state


@pytest.mark.parametrize("percent", [40, 70])
def test_the_smoother_holds_its_floor_through_a_long_gap(read, percent):
    with Smoother(f"{percent}%") as smoother, smoother.gap():
        draws_w = []
        for _ in range(10):
            time.sleep(1)
            draws_w.append(read().draw_w)
    print(draws_w)
    gpu = read()
    assert smoother.failure is None
    assert statistics.median(draws_w[5:]) == pytest.approx(min(gpu.enforced_w, gpu.max_w * percent / 100), rel=0.1)


def test_the_smoother_changes_no_result():
    def train(floor):
        torch.manual_seed(0)
        with Smoother(floor) as smoother:
            model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Dropout(), torch.nn.Linear(512, 1)).cuda()
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(10):
                model(torch.randn(256, 512, device="cuda")).square().mean().backward()
                with smoother.gap():
                    time.sleep(0.05)
                optimizer.step()
        assert (smoother.failure, smoother.slices > 0) == (None, bool(floor))
        return [tensor.tolist() for tensor in model.parameters()], torch.cuda.get_rng_state().tolist()

    assert train("100%") == train(None)

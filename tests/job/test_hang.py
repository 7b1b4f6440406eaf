from dataclasses import replace

import pytest
from msgspec import structs

from slurm_power.gpu.records import Gpu
from slurm_power.job.folder import Progress
from slurm_power.job.hang import GpuReading, HangDetector, NodeReading, choose_gpus, gpu_state, is_dimmed

STALLED = Progress(steps=50, longest_gap_s=2)
IDLE_W, SPINNING_W, BUSY_W = 70, 140, 600


class Job:
    """Two nodes. `draw_w` is a function of the node and the time; None is an unreadable GPU."""

    def __init__(self, draw_w=lambda node, at_s: IDLE_W, *, cores=0, bytes_per_s=0, limit_w=700, nodes=("a", "b")):
        self.draw_w, self.cores, self.bytes_per_s, self.limit_w, self.nodes = draw_w, cores, bytes_per_s, limit_w, nodes
        self.now_s, self.probes, self.energy_j, self.tasks = 0, 0, dict.fromkeys(nodes, 0), (1, 2)

    def _reading(self, node):
        draw_w = self.draw_w(node, self.now_s)
        return NodeReading(
            node=node,
            at_s=self.now_s,
            gpus=None if draw_w is None else [GpuReading(draw_w, self.energy_j[node], self.limit_w, 700)],
            processes=1,
            cpu_s=self.cores * self.now_s,
            io_bytes=self.bytes_per_s * self.now_s,
            tasks={"0": self.tasks},
        )

    def local_gpus(self):
        return self._reading("a")

    def all_nodes(self):
        self.probes += 1
        return {node: self._reading(node) for node in self.nodes}

    def is_complete(self, readings):
        return len(readings) == 2

    def hang(self, progress=lambda at_s: None, output=lambda at_s: 0):
        detector = HangDetector(300, self)
        for self.now_s in range(1, 2000):
            for node in self.nodes:
                self.energy_j[node] += self.draw_w(node, self.now_s) or 0
            if found := detector.check(self.now_s, progress(self.now_s), output(self.now_s)):
                return found
        return None


def at_first(node, at_s):
    return BUSY_W if at_s < 200 else IDLE_W


def test_no_steps_and_a_spinning_collective_is_a_hang_after_the_timeout_and_two_probes():
    job = Job(lambda *_: SPINNING_W, cores=8, bytes_per_s=1000)
    assert not job.hang(lambda _: STALLED).has_lost_tasks
    assert (300 <= job.now_s <= 340, job.probes) == (True, 2)


class Model(Job):
    """Its GPUs rest for a minute and then draw `later_w`. The other node's draw a little more."""

    def __init__(self, max_w, rest_w, later_w, utilization):
        super().__init__(lambda node, at_s: (rest_w if at_s < 60 else later_w) * (1.05 if node == "b" else 1))
        self.max_w, self.utilization = max_w, utilization

    def _reading(self, node):
        reading, utilization = super()._reading(node), 0 if self.now_s < 60 else self.utilization
        reading.gpus[0] = structs.replace(
            reading.gpus[0], limit_w=self.max_w, max_w=self.max_w, utilization=utilization
        )
        return reading


@pytest.mark.parametrize(
    ("job", "is_hung"),
    [
        pytest.param(Model(1000, 190, 290, 100), True, id="a high rest, then spinning"),
        pytest.param(Model(1000, 190, 400, 100), False, id="a high rest, then light work"),
        pytest.param(Model(1000, 70, 290, 100), False, id="a low rest, then light work"),
        pytest.param(Model(70, 10, 28, 0), True, id="a small GPU that only holds a context"),
        pytest.param(Model(1000, 600, 600, 0), False, id="a draw too high for rest"),
    ],
)
def test_idle_is_measured_from_the_gpus_own_rest(job, is_hung):
    assert bool(job.hang(lambda _: STALLED)) == is_hung


def test_a_task_that_has_ended_shows():
    job = Job()
    job.tasks = (1, 3)
    assert job.hang(lambda _: STALLED).has_lost_tasks


def test_slow_steps_stretch_the_timeout():
    assert Job().hang(lambda _: replace(STALLED, longest_gap_s=400)).seconds >= 1200


def test_a_job_that_steps_is_never_probed():
    job = Job()
    assert (job.hang(lambda at_s: replace(STALLED, steps=at_s // 100 + 1)), job.probes) == (None, 0)


@pytest.mark.parametrize(
    ("job", "progress"),
    [
        pytest.param(Job(at_first), Progress(), id="a slow start"),
        pytest.param(Job(), replace(STALLED, busy=1), id="a marked save"),
        pytest.param(Job(bytes_per_s=10**6), STALLED, id="an unmarked save"),
        pytest.param(Job(lambda node, _: BUSY_W if node == "b" else IDLE_W), STALLED, id="work on another node"),
        pytest.param(Job(lambda _, at_s: 700 if 5 < at_s % 30 < 20 else IDLE_W), STALLED, id="work between samples"),
        pytest.param(Job(lambda *_: 150, limit_w=150), STALLED, id="work under a low cap"),
        pytest.param(Job(lambda *_: None), STALLED, id="an unreadable GPU here"),
        pytest.param(Job(lambda node, _: None if node == "b" else IDLE_W), STALLED, id="an unreadable GPU there"),
        pytest.param(Job(nodes=("a",)), STALLED, id="a silent node"),
        pytest.param(Job(), None, id="no API, and no GPU used yet"),
        pytest.param(Job(lambda *_: BUSY_W), None, id="no API, busy GPUs"),
        pytest.param(Job(at_first, cores=1), None, id="no API, work on the CPU"),
    ],
)
def test_what_is_no_hang(job, progress):
    assert job.hang(lambda _: progress) is None


def test_what_follows_the_program_is_judged_as_without_the_api():
    ended = replace(STALLED, has_ended=True)
    assert Job(cores=1).hang(lambda _: ended) is None
    assert Job().hang(lambda _: ended, output=lambda at_s: at_s // 200) is None
    assert Job().hang(lambda _: ended).seconds >= 300


def test_without_the_api_output_is_progress():
    assert Job(at_first).hang(output=lambda at_s: at_s // 200) is None
    assert Job(at_first).hang().seconds >= 300


def test_a_jobs_gpus_are_those_that_cuda_would_use():
    gpus = [Gpu(index=0, is_forbidden=True), *(Gpu(index=i, uuid=f"GPU-{i}abc", draw_w=i) for i in (1, 2))]
    assert [gpu.draw_w for gpu in choose_gpus(gpus, "1,GPU-1a")] == [2, 1]
    assert [gpu.draw_w for gpu in choose_gpus(gpus, None)] == [1, 2]
    assert [choose_gpus(gpus, visible) for visible in ("0,2", "NoDevFiles", "0,")] == [None] * 3


@pytest.mark.parametrize(
    ("limit_w", "undimmed_w", "expected"), [(700, None, False), (450, 450, False), (400, 450, True), (None, 450, True)]
)
def test_dimmed_is_below_the_jobs_own_limit(limit_w, undimmed_w, expected):
    assert is_dimmed(NodeReading(at_s=0, gpus=[GpuReading(limit_w=limit_w, max_w=700)]), undimmed_w) == expected


def test_a_gpu_that_a_bmc_holds_down_is_working():
    gpus = choose_gpus([Gpu(index=0, max_w=700, limit_w=700, external_w=200, draw_w=198)], None)
    assert gpu_state(NodeReading(at_s=0, gpus=gpus), NodeReading(at_s=30, gpus=gpus), {700: 120}) == "busy"

import contextlib
import multiprocessing
import os
import random
import threading
import time
import uuid

import pytest

torch = pytest.importorskip("torch")

from torch.distributed.checkpoint.format_utils import dcp_to_torch_save  # noqa: E402

from slurm_power.job import api  # noqa: E402
from slurm_power.job.checkpoint import CheckpointError, SupersededError  # noqa: E402
from slurm_power.job.checkpoint.pytorch import TorchCheckpointer  # noqa: E402
from slurm_power.job.checkpoint.save import PendingSave  # noqa: E402
from tests.torch import checkpoint_ranks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.Adam(parameters, lr=0.1),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
}


class Net(torch.nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.early, self.late = torch.nn.Linear(4, width), torch.nn.Linear(width, width)
        self.norm = torch.nn.BatchNorm1d(width)

    def forward(self, batch, step):
        hidden = self.norm(self.early(batch))
        return self.late(hidden) if step > 3 else hidden


def training(optimizer="adam", seed=0):
    torch.manual_seed(seed)
    model = Net()
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train(state, first, last):
    for step in range(first, last + 1):
        state["optimizer"].zero_grad()
        batch = torch.randn(5, 4, generator=torch.Generator().manual_seed(step))
        state["model"](batch, step).sin().sum().backward()
        state["optimizer"].step()
        state["scheduler"].step()
    return {name: tensor.tolist() for name, tensor in state["model"].state_dict().items()}


def saved(folder, state, step=1):
    with TorchCheckpointer(folder) as checkpoints:
        checkpoints.save(step, state)


@contextlib.contextmanager
def ranks(training, folder, *arguments, count=2):
    """Yield the processes, and a function that hears the next answer of each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", checkpoint_ranks.__name__])  # It saves seconds for each.
    store, pipes = folder.parent / uuid.uuid4().hex, [context.Pipe() for _ in range(count)]
    processes = [
        context.Process(target=checkpoint_ranks.main, args=(training, store, rank, count, far, folder, *arguments))
        for rank, (_, far) in enumerate(pipes)
    ]
    for process in processes:
        process.start()
    try:
        yield processes, lambda: [near.recv() if near.poll(60) else pytest.fail("no answer") for near, _ in pipes]
    finally:
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def answers(*arguments, **options):
    with ranks(*arguments, **options) as (_, hear):
        return hear()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("at", [0, 2, 4])
def test_neither_saving_nor_resuming_changes_the_weights(tmp_path, optimizer, at):
    """At step 0 the optimizer has no state, and at step 2 one layer has none."""
    undisturbed = train(training(optimizer), 1, 7)
    first, second = training(optimizer), training(optimizer, seed=1)
    train(first, 1, at)
    saved(tmp_path, first, at)
    assert TorchCheckpointer(tmp_path).load(second) == at
    assert train(first, at + 1, 7) == undisturbed
    assert train(second, at + 1, 7) == undisturbed


@pytest.mark.parametrize("size", [10, 1000, 100_000])
def test_the_memory_that_load_sets_aside_fits_a_state_of_another_size(tmp_path, size):
    state, loaded = {"w": torch.arange(size)}, {"w": torch.zeros(size, dtype=torch.int64)}
    with TorchCheckpointer(tmp_path) as checkpoints:
        checkpoints.load({"w": torch.arange(1000)})
        checkpoints.save(1, state)
    TorchCheckpointer(tmp_path).load(loaded)
    assert torch.equal(loaded["w"], state["w"])


def test_an_empty_folder_loads_nothing(tmp_path):
    state = training()
    assert TorchCheckpointer(tmp_path / "new").load(state) == 0
    assert train(state, 1, 3) == train(training(), 1, 3)


def test_plain_values_come_back_as_they_were(tmp_path):
    plain = {"seen": {7: [1, 2], "none": {}}, "best": None, "name": "x"}
    saved(tmp_path, {**plain, "ema": {"w": torch.ones(2), "decay": 0.9}, "count": torch.tensor(5)})
    state = {"seen": {}, "best": 1.0, "name": "", "ema": {"w": torch.zeros(2), "decay": 0}, "count": torch.tensor(0)}
    TorchCheckpointer(tmp_path).load(state)
    assert {key: state[key] for key in plain} == plain
    assert (state["ema"]["w"].tolist(), state["ema"]["decay"], state["count"].item()) == ([1, 1], 0.9, 5)


def test_tensors_of_any_type_and_layout_come_back_when_the_state_changes_shape(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    state = {
        "flags": base[0, :3] > 0,
        "turned": base.T,
        "half": base.bfloat16()[1:, ::2],
        "empty": base[:0],
        "complex": base * 1j,
        "parameter": torch.nn.Parameter(base),
        "listed": [base + 1],
    }
    with TorchCheckpointer(tmp_path) as checkpoints:
        with torch.inference_mode():
            checkpoints.save(1, {"flags": torch.ones(2)})
        checkpoints.save(2, {"flags": torch.ones(2)})
        checkpoints.save(3, state)
    loaded = {key: [base * 0] if key == "listed" else torch.zeros_like(value) for key, value in state.items()}
    TorchCheckpointer(tmp_path).load(loaded)
    torch.testing.assert_close(loaded, state, rtol=0, atol=0)


def test_save_returns_before_storage_is_touched_and_keeps_the_moment(tmp_path, monkeypatch):
    gate, real_open = threading.Event(), PendingSave.open
    monkeypatch.setattr(PendingSave, "open", lambda draft: gate.wait(60) and real_open(draft))
    state = {"w": torch.ones(1000), "more": {"listed": [torch.ones(2)]}, "seen": [1]}
    with TorchCheckpointer(tmp_path) as checkpoints:
        before = set(tmp_path.iterdir())
        checkpoints.save(1, state)
        state["w"] += 1
        state["more"]["listed"][0] += 1
        state["seen"].append(2)
        assert checkpoints.is_saving
        assert set(tmp_path.iterdir()) == before
        gate.set()
    TorchCheckpointer(tmp_path).load(state)
    assert state["w"].unique().tolist() == state["more"]["listed"][0].unique().tolist() == state["seen"] == [1]


def test_pytorchs_own_tools_read_a_checkpoint(tmp_path):
    state = training()
    saved(tmp_path, state)
    dcp_to_torch_save(api.latest_checkpoint(tmp_path).path, tmp_path / "whole.pt")
    weights = torch.load(tmp_path / "whole.pt", weights_only=False)["model"]
    assert torch.equal(weights["early.weight"], state["model"].early.weight)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: {"model": Net(width=7)}, r"(?s)was not loaded: .*[Ss]ize mismatch.*was it saved from this model"),
        (lambda: {"model": torch.nn.Linear(1, 1)}, "no place for its model.early.bias"),
        (lambda: {"model": Net(), "ema": Net()}, "it has no 'ema'"),
        (lambda: {"optimizer": training()["optimizer"]}, "add its model"),
        (Net, "the state is a Net; give a dict"),
    ],
)
def test_a_state_that_does_not_match_is_refused(tmp_path, state, message):
    saved(tmp_path, training())
    with pytest.raises(CheckpointError, match=message):
        TorchCheckpointer(tmp_path).load(state())


def test_an_earlier_run_cannot_save(tmp_path):
    earlier = TorchCheckpointer(tmp_path)
    saved(tmp_path, training(), 5)
    earlier.save(9, training())
    with pytest.raises(SupersededError):
        earlier.wait()
    assert api.latest_checkpoint(tmp_path).step == 5


def test_ranks_must_have_met(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(CheckpointError, match="call init_process_group first"):
        TorchCheckpointer(tmp_path)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["ddp", "fsdp"])
def test_two_ranks_resume_to_the_same_weights_and_one_rank_loads_them(tmp_path, is_sharded):
    def run(name, last, count=2):
        return answers(checkpoint_ranks.train, tmp_path / name, last, is_sharded, count=count)

    weights = run("undisturbed", 6)[0]["weights"]
    assert run("stopped", 3)[0]["weights"] != weights
    assert run("stopped", 6) == [{"resumed": 3, "weights": weights}] * 2
    assert run("stopped", 6, count=1) == [{"resumed": 6, "weights": weights}]


def test_one_ranks_failure_reaches_both_and_the_next_save_works(tmp_path):
    for in_the_writer, in_the_snapshot in answers(checkpoint_ranks.fail_on_rank_1, tmp_path / "c"):
        assert "step 1 was not saved" in in_the_writer
        assert "rank 1: File too large" in in_the_writer
        assert "generator" in in_the_snapshot
    assert [path.name for path in (tmp_path / "c").glob("run-*")] == ["run-0001-save-000003-step-3"]


def test_kill_9_at_random_moments_leaves_a_checkpoint_that_loads(tmp_path):
    rng, published = random.Random(7), 0
    for _ in range(int(os.environ.get("KILLS", 6))):
        with ranks(checkpoint_ranks.save_for_ever, tmp_path / "c") as (processes, hear):
            (resumed, values), on_rank_1 = hear()
            assert (resumed, values) == on_rank_1 == (resumed, {resumed})
            assert resumed >= published
            published, _ = hear()
            hear()  # The second save has begun, so the first is published.
            time.sleep(rng.uniform(0, 0.1))
            rng.choice(processes).kill()
            time.sleep(rng.uniform(0, 0.02))

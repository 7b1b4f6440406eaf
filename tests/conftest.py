import functools
import importlib
import os
import pkgutil
import socket
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import slurm_power
from slurm_power.lab import gpu_board as board_module
from slurm_power.lab.gpu_board import LIBRARY, GpuBoard
from slurm_power.setup.files import build_library
from slurm_power.wire.key import create_key, load_key

settings.register_profile("any", deadline=None, database=None, suppress_health_check=list(HealthCheck))
settings.register_profile("seeded", settings.get_profile("any"), derandomize=True)
settings.load_profile("seeded")

# No test may reach a cluster or a lab that the person running it has set up.
for name in [name for name in os.environ if name.startswith("SLURM")]:
    del os.environ[name]
os.environ["SLURM_CONF"] = "/nonexistent/slurm.conf"


@functools.cache
def import_every_module():
    for module in pkgutil.walk_packages(slurm_power.__path__, "slurm_power."):
        if not any(word in module.name for word in ("__main__", "pytorch", "matrices")):  # the last two need PyTorch
            importlib.import_module(module.name)


def pytest_runtest_setup(item):
    """Hypothesis also draws constants from our loaded modules. With all loaded, earlier tests cannot change that."""
    if item.get_closest_marker("hypothesis"):
        import_every_module()


@pytest.fixture(scope="session")
def samples():
    """Recorded output of real systems. It is not ours to distribute, so it is optional."""
    folder = Path(os.environ.get("SAMPLE_DATA") or Path(__file__).parents[2] / "shared/data")
    if not folder.is_dir():
        pytest.skip("set SAMPLE_DATA to a folder of recorded output")
    return folder


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / LIBRARY
    build_library(Path(board_module.__file__).with_name("nvml.c"), library, f"-Wl,-soname,{LIBRARY}", "-Werror", "-ldl")
    return library


@pytest.fixture
def board(tmp_path, nvml_library):
    return GpuBoard.create(tmp_path / "n1", nvml_library, minors=[2, 3, 1, 0])


@pytest.fixture
def key(tmp_path):
    create_key(tmp_path / "key")
    return load_key(tmp_path / "key")


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]

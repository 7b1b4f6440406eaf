"""The emulated NVML has no file of MIG minors, so pynvml's calls are stood in for."""

import msgspec
import pynvml
import pytest

from slurm_power.gpu import nvml
from slurm_power.gpu.records import Gpu, MigSlice


@pytest.fixture
def minors(tmp_path, mocker):
    answers = {
        "MigMode": [1, 1],
        "MaxMigDeviceCount": 1,
        "MigDeviceHandleByIndex": "slice",
        "UUID": "MIG-a",
        "MinorNumber": 1,
        "Attributes": pynvml.c_nvmlDeviceAttributes(
            gpuInstanceSliceCount=3, computeInstanceSliceCount=1, memorySizeMB=40192
        ),
        "GpuInstanceId": 2,
        "ComputeInstanceId": 1,
        "Name": "A100 MIG 1c.3g.40gb",
    }
    for name, answer in answers.items():
        mocker.patch.object(pynvml, f"nvmlDeviceGet{name}", autospec=True, return_value=answer)
    mocker.patch.object(nvml, "_slices", {})
    return mocker.patch.object(nvml, "_MIG_MINORS", tmp_path / "mig-minors")


def read():
    return msgspec.convert({"index": 0, **nvml._mig("gpu")}, Gpu).identity()


def test_a_slice_is_described_once_all_about_it_is_known(minors):
    bare = Gpu(index=0, mig_uuids=("MIG-a",))
    assert read() == bare
    minors.write_text("config 1\ngpu1/gi2/access 156\n")
    assert read() == bare
    minors.write_text("config 1\ngpu1/gi2/access 156\ngpu1/gi2/ci0/access 157\ngpu1/gi2/ci1/access 158\n")
    pynvml.nvmlDeviceGetName.side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert read() == bare
    pynvml.nvmlDeviceGetName.side_effect = None
    piece = MigSlice(name="A100 MIG 1c.3g.40gb", gpu_slices=3, compute_slices=1, memory_mb=40192, caps=(156, 158))
    assert read().mig_slices == (piece,)

from types import SimpleNamespace

import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.gpu.numbering import job_uuids
from slurm_power.gpu.records import Gpu
from slurm_power.setup.doctor.host import _numbering
from slurm_power.setup.site import Site, SiteNode
from slurm_power.slurm import parse_text
from slurm_power.slurm.gres import read_as_slurmd, read_gres_conf

GPUS = [
    Gpu(index=index, uuid=f"GPU-{index}", minor=minor, model="NVIDIA H100") for index, minor in enumerate([2, 3, 1, 0])
]
SPLIT = [Gpu(index=0, uuid="GPU-0", minor=2, mig_uuids=("MIG-a", "MIG-b")), *GPUS[1:]]


@pytest.fixture
def resolve(tmp_path):
    def resolve(conf, positions, visible=None, gpus=GPUS):
        if conf is not None:
            (tmp_path / "gres.conf").write_text(conf)
        found = job_uuids(
            positions,
            positions if visible is None else visible,
            gpus,
            lambda: read_gres_conf(tmp_path / "gres.conf", "n2", tmp_path / "slurm.conf"),
            lambda: (24, 11, 5),
        )
        return [int(uuid[4:]) for uuid in found]

    return resolve


@pytest.mark.parametrize(
    ("conf", "indices"),
    [
        ("Name=gpu File=/dev/nvidia[0-3]", [3, 2]),
        ("Name=gpu File=/dev/nvidia[3,1]\nName=gpu File=/dev/nvidia0", [1, 2]),
        ("name=gpu type=a file=/dev/nvidia2,/dev/nvidia0 # two", [0, 3]),
        ("NodeName=n1 Name=gpu File=/dev/nvidia[0-1]\r\nNodeName=n[2-3] Name=gpu \\\r\n File=/dev/nvidia[2-3]", [0, 1]),
        ('Name=mps Count=100 File=/dev/nvidia3\nName = gpu File="/dev/nvidia[1-2]"', [2, 0]),
        ("AutoDetect=nvml", [0, 1]),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-1]", [2, 3]),
        ("AutoDetect=nvidia", [3, 2]),
        ("AutoDetect=nvml\nNodeName=n2 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]", [3, 2]),
        ("NodeName=n1 AutoDetect=nvidia\nNodeName=n2 AutoDetect=nvml", [0, 1]),
    ],
)
def test_positions_follow_each_gres_conf_ordering(resolve, conf, indices):
    assert resolve(conf, "0,1") == indices
    assert resolve(conf, "0,1", visible="") == indices


TWO_TYPES = "Name=gpu Type=a File=/dev/nvidia[0,3]\nName=gpu Type=3090 File=/dev/nvidia[1-2]"


@pytest.mark.parametrize(
    ("conf", "nodes", "indices"),
    [
        (TWO_TYPES, "NodeName=n2 Gres=gpu:a:2,gpu:3090:2", [3, 1]),
        (TWO_TYPES, "NodeName=n20 Gres=gpu:a:2\nNodeName=n1,n2 Gres=shard:8,gpu:3090:2,gpu:A:2", [2, 0]),
        (TWO_TYPES, "NodeName=DEFAULT Gres=gpu:a,gpu:3090:2\nPrologFlags='\nnodename=n[1-4] \\\n CPUs=8", [3, 2]),
        (TWO_TYPES, "NodeName=n2 Gres=gpu:4", [3, 1]),
        ("AutoDetect=nvml", "NodeName=n2 Gres=gpu:h100:3", [0, 2]),
        ("AutoDetect=nvml", "NodeName=n2 Gres=gpu:h100:4", [0, 1]),
    ],
)
def test_slurm_conf_chooses_and_orders_too(resolve, tmp_path, conf, nodes, indices):
    (tmp_path / "slurm.conf").write_text("ClusterName=c\ninclude nodes.conf\n")
    (tmp_path / "nodes.conf").write_text(nodes)
    assert resolve(conf, "0,1") == indices


def test_a_type_leaves_the_displays_gpu_out_and_no_guess_is_made_without_its_model(resolve, tmp_path):
    (tmp_path / "slurm.conf").write_text("NodeName=n2 Gres=gpu:h100:3")
    display = Gpu(index=3, uuid="GPU-3", minor=0, model="NVIDIA T400")
    assert resolve("AutoDetect=nvml", "0,1,2", gpus=[*GPUS[:3], display]) == [0, 1, 2]
    with pytest.raises(SlurmPowerError, match="by a model that NVML does not tell"):
        resolve("AutoDetect=nvml", "0", gpus=[*GPUS[:3], Gpu(index=3, uuid="GPU-3", minor=0)])


@pytest.mark.parametrize("conf", ["AutoDetect=full", "NodeName=n1 Name=gpu File=/dev/nvidia0", None])
@pytest.mark.parametrize(("plugins", "uuid"), [(["nvidia", "nvml"], "GPU-0"), (["nvidia"], "GPU-3"), ([], "GPU-0")])
def test_full_detection_is_a_dynamic_nodes_default_and_follows_slurms_build(tmp_path, mocker, conf, plugins, uuid):
    (tmp_path / "slurm.conf").write_text("NodeName=n1 Gres=gpu:1")
    if conf:
        (tmp_path / "gres.conf").write_text(conf)
    for plugin in plugins:
        (tmp_path / f"gpu_{plugin}.so").touch()
    slurm = mocker.Mock(conf=tmp_path / "slurm.conf", version=lambda: (26, 5))
    slurm.config.return_value = parse_text.config(f"PluginDir = /absent:{tmp_path}\n")
    assert job_uuids("0", "", GPUS, lambda: read_as_slurmd(slurm, "n2"), slurm.version) == [uuid]
    with pytest.raises(SlurmPowerError, match="no File= or AutoDetect"):
        job_uuids("0", "", GPUS, lambda: read_gres_conf(tmp_path / "gres.conf", "n2", slurm.conf), lambda: (25, 11, 1))


def test_a_type_that_gres_leaves_out_is_not_counted(resolve, tmp_path):
    (tmp_path / "slurm.conf").write_text("NodeName=n2 Gres=gpu:3090:2")
    assert resolve(f"AutoDetect=nvml\n{TWO_TYPES}", "0,1") == [2, 0]


def test_an_included_file_counts(resolve, tmp_path):
    (tmp_path / "more.conf").write_text("Name=gpu File=/dev/nvidia3")
    assert resolve("Include more.conf\nName=gpu File=/dev/nvidia0", "0,1") == [1, 3]


def test_uuids_need_no_gres_conf(resolve):
    assert resolve(None, "0,1", "GPU-3,GPU-1") == [3, 1]


@pytest.mark.parametrize("visible", ["MIG-b,MIG-a,GPU-2", "MIG-GPU-0/1/0,GPU-2"])
def test_a_mig_slice_means_its_parent(resolve, visible):
    assert resolve("AutoDetect=nvml", "0,1,3", visible, SPLIT) == [0, 2]


@pytest.mark.parametrize(
    ("conf", "positions", "gpus", "message"),
    [
        (None, "0", GPUS, "cannot read"),
        ("Name=gpu Count=4", "0", GPUS, "no File= or AutoDetect"),
        ("Name=gpu File=/dev/nvidia[0-3]", "4", GPUS, "none of the 4"),
        ("Name=gpu File=/dev/nvidia7", "0", GPUS, "none of the 4"),
        ("Name=gpu File=/dev/dri/renderD128", "0", GPUS, "no /dev/nvidiaN"),
        ("Name=gpu File=/dev/nvidia[0-", "0", GPUS, r"gres.conf:1: .*unmatched"),
        ("Include gres.conf", "0", GPUS, "look for a loop"),
        ("AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]", "1", SPLIT, "ambiguous"),
        (TWO_TYPES, "0", GPUS, "several types"),
        ("AutoDetect=rsmi", "1", GPUS, "is unknown"),
        ("", "GPU-9", GPUS, "none of the 4"),
    ],
)
def test_no_guess_is_made(resolve, conf, positions, gpus, message):
    with pytest.raises(SlurmPowerError, match=message):
        resolve(conf, positions, gpus=gpus)


@pytest.mark.parametrize(
    ("release", "gpus", "taken", "faults"),
    [((24, 11), SPLIT, 4, 1), ((24, 11), SPLIT, 5, 0), ((25, 11), SPLIT, 4, 0), ((24, 11), SPLIT[:1], 1, 0)],
)
def test_doctor_tells_of_whole_gpus_that_slurm_only_numbers(tmp_path, mocker, release, gpus, taken, faults):
    (tmp_path / "gres.conf").write_text("AutoDetect=nvml")
    (tmp_path / "slurm.conf").write_text(f"NodeName=n2 Gres=gpu:{taken}")
    nodes = {"n2": SiteNode("n2", taken)}
    site = Site(release=release, conf=str(tmp_path / "slurm.conf"), bin_dir="", settings={}, nodes=nodes)
    config = mocker.Mock()
    config.slurm.client().full_version.return_value = release
    found = list(_numbering(SimpleNamespace(site=site, config=config), "n2", gpus))
    assert ["AutoDetect=off" in str(finding) for finding in found] == [True] * faults

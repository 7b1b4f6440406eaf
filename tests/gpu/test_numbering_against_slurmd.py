"""Random nodes, numbered by us and by the real `slurmd -G`, which reads its GPUs from fake_gpus.conf."""

import os
import random
import re
import shutil
import subprocess

import pytest

from slurm_power.gpu.numbering import job_uuids
from slurm_power.gpu.records import Gpu
from slurm_power.slurm.gres import read_gres_conf

SLURMD = shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin")
# One type is part of another, and of two models' names.
TYPES = {
    "NVIDIA A100 80GB PCIe": ["a100", "A100_80", "alpha"],
    "NVIDIA A10": ["a10", "nvidia_a10", "beta"],
    "Tesla T4": ["t4", "tesla", "gamma"],
}


def random_node(chance):
    minors = chance.sample(range(12), chance.randint(2, 6))
    models = chance.sample(sorted(TYPES), chance.randint(1, 3))
    gpus = [Gpu(index=i, minor=n, uuid=f"nvidia{n}", model=chance.choice(models)) for i, n in enumerate(minors)]
    types = {model: chance.choice(TYPES[model]) for model in models}
    is_detected, has_files = chance.choice([(True, True), (True, True), (True, False), (False, True)])
    lines = [f"Name=gpu Type={types[g.model]} File=/dev/{g.uuid}" for g in chance.sample(gpus, len(gpus)) if has_files]
    counts = {types[model]: sum(gpu.model == model for gpu in gpus) for model in models}
    counts = {kind: count for kind, count in counts.items() if count}
    taken = chance.sample(sorted(counts), chance.randint(1, len(counts)))
    gres = ",".join(f"gpu:{kind}:{chance.choice([counts[kind], chance.randint(1, counts[kind])])}" for kind in taken)
    return gpus, is_detected, lines, gres if chance.random() < 0.8 else f"gpu:{chance.randint(1, len(gpus))}"


def slurmds_order(folder, gpus, is_detected, lines, gres):
    """Its devices are files in the folder, and its AutoDetect is the fake list, since it is built without NVML."""
    folder.mkdir()
    for gpu in gpus:
        (folder / gpu.uuid).touch()
    (folder / "slurm.conf").write_text(
        "ClusterName=c\nSlurmctldHost=localhost\nGresTypes=gpu\nSelectType=select/cons_tres\n"
        f"ProctrackType=proctrack/pgid\nNodeName=g1 NodeAddr=127.0.0.1 CPUs=1 Gres={gres}\n"
    )
    (folder / "gres.conf").write_text("".join(f"{line}\n" for line in lines).replace("/dev/", f"{folder}/"))
    if is_detected:
        (folder / "fake_gpus.conf").write_text("".join(_fake(gpu, len(gpus), folder) for gpu in gpus))
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    done = subprocess.run([SLURMD, "-G", "-N", "g1"], env=environment, capture_output=True, text=True, check=True)
    return re.findall(r"Gres Name=gpu .*File=\S*/(nvidia\d+)", done.stdout + done.stderr)


def _fake(gpu, count, folder):
    """A line for the GPU, or one for each of its slices, with the links and files that Slurm's NVML plugin gives."""
    lines = []
    for place, name in enumerate(gpu.mig_uuids):
        (cap := folder / f"cap{gpu.minor}{place}").touch()
        links = ",".join("-1" if other == place else "0" for other in range(len(gpu.mig_uuids)))
        lines.append(f"a100_1g.5gb|1|0|{links}|{folder / gpu.uuid},{cap}|{name}\n")
    if lines:
        return "".join(lines)
    links = ",".join("-1" if other == gpu.index else "0" for other in range(count))
    return f"{gpu.model.lower().replace(' ', '_')}|1|0|{links}|{folder / gpu.uuid}\n"


@pytest.mark.skipif(not SLURMD, reason="needs slurmd")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.slow)], ids=str)
def test_a_job_gets_the_gpus_that_slurmd_hands_out(tmp_path, seeds):
    compared = 0
    for seed in seeds:
        gpus, is_detected, lines, gres = node = random_node(random.Random(seed))
        expected = slurmds_order(tmp_path / str(seed), *node)
        (tmp_path / "gres.conf").write_text("\n".join(["AutoDetect=nvml" if is_detected else "", *lines]))
        (tmp_path / "slurm.conf").write_text(f"NodeName=g1 Gres={gres}")
        conf = read_gres_conf(tmp_path / "gres.conf", "g1", tmp_path / "slurm.conf")
        ours = [job_uuids(str(number), "", gpus, lambda conf=conf: conf)[0] for number in range(len(expected))]
        assert ours == expected, (seed, node)
        compared += len(expected)
    assert compared > len(seeds)


def random_split_gpu(chance, index, minor):
    slices = chance.choice([0, 0, 1, 2, 7]) if index else chance.randint(1, 7)
    names = tuple(f"MIG-{minor}-{place}" for place in range(slices))
    return Gpu(index=index, minor=minor, uuid=f"nvidia{minor}", model="A100 SXM", mig_uuids=names)


@pytest.mark.skipif(not SLURMD, reason="needs slurmd")
@pytest.mark.parametrize("seed", range(12))
def test_whole_gpus_and_slices_of_one_node_are_numbered_as_slurmd_does(tmp_path, seed):
    chance = random.Random(seed)
    gpus = [random_split_gpu(chance, *place) for place in enumerate(chance.sample(range(12), chance.randint(2, 8)))]
    whole, slices = sum(not gpu.mig_uuids for gpu in gpus), sum(len(gpu.mig_uuids) for gpu in gpus)
    gres = f"gpu:a100_sxm:{whole},gpu:1g.5gb:{slices}" if whole and seed % 2 else f"gpu:{whole + slices}"
    expected = slurmds_order(tmp_path / "node", gpus, True, [], gres)
    (tmp_path / "gres.conf").write_text("AutoDetect=nvml")
    conf = read_gres_conf(tmp_path / "gres.conf", "g1", tmp_path / "node/slurm.conf")
    assert [job_uuids(str(number), "", gpus, lambda: conf)[0] for number in range(whole + slices)] == expected

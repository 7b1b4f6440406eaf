"""Random nodes, numbered by us and by the real `slurmd -G`, which reads its GPUs from fake_gpus.conf."""

import os
import random
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from slurm_power.gpu.numbering import job_uuids
from slurm_power.gpu.records import Gpu, MigSlice
from slurm_power.slurm.gres import read_gres_conf

SLURMD = shutil.which("slurmd", path=f"{os.environ['PATH']}:/usr/sbin")
# One type is part of another, and of two models' names.
TYPES = {
    "NVIDIA A100 80GB PCIe": ["a100", "A100_80", "alpha"],
    "NVIDIA A10": ["a10", "nvidia_a10", "beta"],
    "Tesla T4": ["t4", "tesla", "gamma"],
}

# By what NVML says of a slice: its profile from Slurm 23.02.6, and before that.
PROFILES = {
    ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", 1, 1, 9728): ("1g.10gb", "1g.10gb"),
    ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 3, 3, 40192): ("3g.40gb", "3g.39gb"),
    ("NVIDIA A100-SXM4-80GB", 2, 1, 19968): ("1c.2g.20gb", "2g.20gb"),
}


def profile_of(piece, release):
    return PROFILES[piece.name, piece.gpu_slices, piece.compute_slices, piece.memory_mb][release < (23, 2, 6)]


def files_of(gpu, piece):
    return ",".join([f"/dev/{gpu.uuid}", *(f"/dev/nvidia-cap{cap}" for cap in piece.caps)])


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


def slurmds_order(*node):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # slurmd cuts fake_gpus.conf's lines at 256 bytes.
        return _ask_slurmd(Path(folder), *node)


def _ask_slurmd(folder, gpus, is_detected, lines, gres, release=None):
    """Its devices are files in the folder, and its AutoDetect is the fake list, since it is built without NVML."""
    for gpu in gpus:
        (folder / gpu.uuid).touch()
    (folder / "slurm.conf").write_text(
        "ClusterName=c\nSlurmctldHost=localhost\nGresTypes=gpu\nSelectType=select/cons_tres\n"
        f"ProctrackType=proctrack/pgid\nNodeName=g1 NodeAddr=127.0.0.1 CPUs=1 Gres={gres}\n"
    )
    (folder / "gres.conf").write_text("".join(f"{line}\n" for line in lines).replace("/dev/", f"{folder}/"))
    if is_detected:
        (folder / "fake_gpus.conf").write_text("".join(_fake(gpu, len(gpus), folder, release) for gpu in gpus))
    environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
    done = subprocess.run([SLURMD, "-G", "-N", "g1"], env=environment, capture_output=True, text=True, check=True)
    return re.findall(r"Gres Name=gpu .*File=\S*/(nvidia\d+)", done.stdout + done.stderr)


def our_order(folder, count, gpus, is_detected, lines, gres, release=None):
    (folder / "gres.conf").write_text("\n".join(["AutoDetect=nvml" if is_detected else "", *lines]))
    (folder / "slurm.conf").write_text(f"NodeName=g1 Gres={gres}")
    conf = read_gres_conf(folder / "gres.conf", "g1", folder / "slurm.conf")
    return [job_uuids(str(number), "", gpus, lambda: conf, lambda: release)[0] for number in range(count)]


def _fake(gpu, count, folder, release):
    """A line for the GPU, or one for each of its slices, as that release's NVML plugin gives them."""
    lines = []
    for place, (uuid, piece) in enumerate(zip(gpu.mig_uuids, gpu.mig_slices, strict=True)):
        for cap in piece.caps:
            (folder / f"nvidia-cap{cap}").touch()
        links = ",".join("-1" if other == place else "0" for other in range(len(gpu.mig_uuids)))
        links = links if release < (23, 2, 7) else "(null)"
        files = files_of(gpu, piece).replace("/dev/", f"{folder}/")
        lines.append(f"nvidia_a100_{profile_of(piece, release)}|1|0|{links}|{files}|{uuid}\n")
    if lines:
        return "".join(lines)
    links = ",".join("-1" if other == gpu.index else "0" for other in range(count))
    return f"{gpu.model.lower().replace(' ', '_')}|1|0|{links}|{folder / gpu.uuid}\n"


@pytest.mark.skipif(not SLURMD, reason="needs slurmd")
@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.slow)], ids=str)
def test_a_job_gets_the_gpus_that_slurmd_hands_out(tmp_path, seeds):
    compared = 0
    for seed in seeds:
        node = random_node(random.Random(seed))
        expected = slurmds_order(*node)
        assert our_order(tmp_path, len(expected), *node) == expected, (seed, node)
        compared += len(expected)
    assert compared > len(seeds)


def random_split_gpu(chance, index, minor):
    slices = []
    for instance in chance.sample(range(15), chance.choice([0, 0, 1, 2, 7]) if index else chance.randint(1, 7)):
        name, gpu_slices, compute_slices, memory_mb = chance.choice(list(PROFILES))
        cap = 3 + 135 * minor + 9 * instance
        sizes = {"gpu_slices": gpu_slices, "compute_slices": compute_slices, "memory_mb": memory_mb}
        slices.append(MigSlice(name=name, caps=(cap, cap + 1), **sizes))
    uuids = tuple(f"MIG-{minor}-{place}" for place in range(len(slices)))
    model = "NVIDIA A100-SXM4-80GB"
    return Gpu(index=index, minor=minor, uuid=f"nvidia{minor}", model=model, mig_uuids=uuids, mig_slices=tuple(slices))


def random_split_node(chance, release):
    """The type `a100` is part of the slices' names too."""
    gpus = [random_split_gpu(chance, *place) for place in enumerate(chance.sample(range(12), chance.randint(2, 8)))]
    whole = chance.choice(["a100", "a100-sxm4"])
    devices = [(whole, f"File=/dev/{gpu.uuid}") for gpu in gpus if not gpu.mig_uuids]
    devices += [(profile_of(s, release), f"MultipleFiles={files_of(gpu, s)}") for gpu in gpus for s in gpu.mig_slices]
    taken = chance.sample(devices, chance.choice([len(devices), chance.randint(1, len(devices))]))
    is_typed, has_files = chance.random() < 0.7, chance.random() < 0.4
    lines = [f"Name=gpu {f'Type={kind}' if is_typed else ''} {files}" for kind, files in taken] if has_files else []
    typed = ",".join(f"gpu:{kind}:{count}" for kind, count in Counter(kind for kind, _ in taken).items())
    return gpus, True, lines, typed if is_typed else f"gpu:{len(taken)}", release


@pytest.mark.skipif(not SLURMD, reason="needs slurmd")
@pytest.mark.parametrize("release", [(22, 5, 8), (23, 2, 6), (23, 2, 7)], ids=str)
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)], ids=str)
def test_whole_gpus_and_slices_of_one_node_are_numbered_as_slurmd_does(tmp_path, seeds, release):
    for seed in seeds:
        node = random_split_node(random.Random(seed), release)
        expected = slurmds_order(*node)
        assert expected
        assert our_order(tmp_path, len(expected), *node) == expected, (seed, node[2:])


@pytest.mark.skipif(not SLURMD, reason="needs slurmd")
@pytest.mark.parametrize("release", [(22, 5, 8), (24, 11, 5)], ids=str)
def test_slices_need_no_description_where_all_devices_are_taken(tmp_path, release):
    chance = random.Random(1)
    gpus = [random_split_gpu(chance, *place) for place in enumerate(chance.sample(range(12), 8))]
    count = sum(len(gpu.mig_uuids) or 1 for gpu in gpus)
    rest = True, [], f"gpu:{count}", release
    bare = [replace(gpu, mig_slices=()) for gpu in gpus]
    assert our_order(tmp_path, count, bare, *rest) == slurmds_order(gpus, *rest)

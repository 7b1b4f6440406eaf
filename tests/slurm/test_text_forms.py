import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_power.slurm.client import Slurm
from slurm_power.slurm.hostlist import expand, fold
from slurm_power.slurm.parse_text import gpu_count


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("n3,n1,n1", "n3 n1 n1"),
        ("gpu[08-10,3]", "gpu08 gpu09 gpu10 gpu3"),
        ("r[1-2]n[1-2]", "r1n1 r1n2 r2n1 r2n2"),
        ("n[1-2]-ib, x", "n1-ib n2-ib x"),
        ("", ""),
    ],
)
def test_expand(text, hosts):
    assert expand(text) == hosts.split()


@pytest.mark.parametrize(
    "text", ["n[1-", "n1]", "n[]", "n[5-1]", "n[1-5/2]", "n[[1]]", "n[1-999999999999]", "a[1-999]b[1-999]"]
)
def test_a_bad_hostlist_is_refused(text):
    with pytest.raises(ValueError, match=r"write it like|more than 200,000"):
        expand(text)


@pytest.mark.parametrize(
    "text",
    ["[1-200000]" * 3000, "x" * 30_000 + "[1-200000]", "x" * 240 + "[1-200000]"],
    ids=["many ranges", "long name", "many long names"],
)
def test_a_huge_hostlist_is_refused_before_it_is_built(text, mocker):
    product = mocker.patch("itertools.product")
    with pytest.raises(ValueError, match="more than"):
        expand(text)
    product.assert_not_called()


def test_fold():
    assert fold(["n10", "n9", "n1", "gpu01", "gpu02", "head", "n1"]) == "gpu[01-02],head,n[1,9-10]"


@given(st.sets(st.from_regex(r"[ab][0-1]{0,2}[089]?(-ib)?", fullmatch=True)))
def test_folding_loses_nothing(hosts):
    assert sorted(expand(fold(hosts))) == sorted(hosts)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("gres:gpu:2", 2),
        ("gres/gpu:2", 2),
        ("gres/gpu=2", 2),
        ("gres:gpu", 1),
        ("gpu:a100", 1),
        ("gpu:2080ti:3", 3),
        ("gpu:2080:3", 3),
        ("gres/gpu:3090=2,gres/gpu=2", 2),
        ("cpu=8,gres/gpu:a100=1,gres/gpu=1", 1),
        ("gres/gpu:h100:1,gres/gpu:h200:1", 2),
        ("gpu:nvidia_a100_1g.5gb:21(S:0-1),nsight:no_consume:1", 21),
        ("gpu:h100:2(IDX:0,3),shard:a40:40(0/200,40/200)", 2),
        ("gres/gpumem=36266M,gres/gpuutil=100", 0),
        ("gres:gpu:1k", 1024),
        ("gres/gpu:h100:2KB", 2000),
        ("gres:gpu:+2,gres:gpu:a100: 03", 5),
        ("gpu:1g.5gb", 1),
        ("(null)", 0),
        (None, 0),
    ],
)
def test_gpu_count(text, count):
    assert gpu_count(text) == count


def test_a_task_name_that_imitates_the_start_of_a_line_is_no_error_of_slurm(monkeypatch):
    fields = "N/A|N/A|RUNNING|0|1|1|1|1|1|1|2|N/A|n1|normal"
    shown = f"8|7|0|{fields}|a\n7|b|\n7|7|1|{fields}|a\n7|b|\n"
    monkeypatch.setattr(Slurm, "run", lambda *_: shown.encode())
    assert Slurm().named_job(7) is None

"""Parts of doctor that need no running Slurm."""

from types import SimpleNamespace

import pytest

from slurm_power.setup.doctor.host import check_priority
from slurm_power.setup.doctor.results import split_fix
from slurm_power.setup.site import Site


@pytest.mark.parametrize(
    ("release", "storage", "faults"), [((23, 2), "none", 1), ((23, 2), "slurmdbd", 0), ((23, 11), "none", 0)]
)
def test_the_prioritizer_needs_slurmdbd_on_23_02(release, storage, faults):
    settings = {"PriorityType": ["priority/multifactor"], "AccountingStorageType": [f"accounting_storage/{storage}"]}
    site = Site(release=release, conf="", bin_dir="", settings=settings, nodes={})
    context = SimpleNamespace(site=site, config=SimpleNamespace(ever_acts=lambda part: True))
    assert ["slurmdbd" in str(result) for result in check_priority(context)] == [True] * faults


def test_an_error_with_no_next_step_is_still_a_message():
    assert (split_fix("it failed; so; fix it"), split_fix("it failed")) == (
        ("it failed; so", "fix it"),
        ("it failed", ""),
    )

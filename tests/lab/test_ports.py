"""Labs that start side by side."""

from contextlib import ExitStack

import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.lab import build


def test_ports_that_a_starting_lab_has_not_bound_yet_go_to_no_other(monkeypatch):
    monkeypatch.setattr(build, "_PORTS", range(9_600, 9_600 + 3 * build._PORT_BLOCK))  # two blocks that no lab gets
    with ExitStack() as claims:
        assert build._free_ports(["web"], claims) != build._free_ports(["web"], claims)
        with pytest.raises(SlurmPowerError, match="not enough free ports"):
            build._free_ports(["web"], claims)
    with ExitStack() as claims:
        assert build._free_ports(["web"], claims)

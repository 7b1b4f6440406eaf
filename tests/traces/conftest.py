import math

import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.jobs.read import read_trace


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "jobs"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(path, **options)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    def refusal(content, **options):
        with pytest.raises(SlurmPowerError) as caught:
            read(content, **options)
        return str(caught.value).replace(f"{tmp_path}/", "")

    return refusal


@pytest.fixture
def jobs():
    """A trace's jobs as tuples of the named columns, with None for NaN."""

    def jobs(trace, columns="submit_s run_s gpus"):
        rows = zip(*(getattr(trace, column).tolist() for column in columns.split()), strict=True)
        return [tuple(None if math.isnan(value) else value for value in row) for row in rows]

    return jobs


@pytest.fixture
def skips():
    return lambda trace: {skip.reason: (skip.count, skip.first) for skip in trace.skipped}

import pytest

from tests.fence.fences import PASSWORD
from tests.meters.servers import secret_file


@pytest.fixture
def password_file(tmp_path):
    return secret_file(tmp_path / "password", PASSWORD + "\n")

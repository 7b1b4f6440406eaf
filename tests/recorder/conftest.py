import pytest

from tests.meters.servers import until
from tests.recorder.targets import Hook, SendersOnHistory


@pytest.fixture
def hook():
    with Hook() as server:
        yield server


@pytest.fixture
def notifier(tmp_path):
    notifier = SendersOnHistory(tmp_path)
    yield notifier
    until("the senders' end", lambda: notifier.follow() or not list(notifier.folder.glob("*.json")))
    assert notifier.complaints == []

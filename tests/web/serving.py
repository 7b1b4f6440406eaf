"""The real server, over a made-up recorder."""

import threading
from contextlib import contextmanager
from types import SimpleNamespace

from slurm_power.web.app import create_server
from slurm_power.web.listen import Address, listening
from slurm_power.web.page_data import PageData


@contextmanager
def serving(campus, hosts=()):
    """The caller polls, so that it knows what the page has."""
    data = PageData(campus, "campus")
    data.poll()
    with listening(Address("127.0.0.1", 0)) as listener:
        server = create_server(listener, data, hosts)
        (thread := threading.Thread(target=server.run, daemon=True)).start()
        port = listener.getsockname()[1]
        try:
            yield SimpleNamespace(campus=campus, data=data, port=port, url=f"http://127.0.0.1:{port}/")
        finally:
            # The loop's own thread closes the trigger, so it must wait until nobody is pulling that.
            server.task_dispatcher.shutdown()
            pulled = threading.Event()
            server.trigger.pull_trigger(lambda: pulled.wait() and server.asyncore.close_all(server._map))
            pulled.set()
            thread.join(10)

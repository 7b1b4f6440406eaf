"""Servers on loopback that stand in for targets, and a history with senders on it."""

import json
import threading

from slurm_power.config.notify import Notify
from slurm_power.history.records import Event
from slurm_power.history.store import Store
from slurm_power.recorder.notify.backlog import backlog_file
from slurm_power.recorder.notify.senders import Senders
from tests.meters.servers import Handler, Web, secret_file

SECRET = "s3cr3t-0123456789abcdef012345678"


class PostHandler(Handler):
    def do_POST(self):  # noqa: N802
        hook, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, headers = hook.status, hook.headers
        hook.requests.append((self.path, self.headers, body))
        hook.may_answer.wait()
        if status < 300:
            hook.accepted.append(body)
        self.answer(f"you sent {self.path} {body}".encode(), status, **headers)


class Hook(Web):
    def __init__(self, certificate_file=None):
        super().__init__(certificate_file)
        self.RequestHandlerClass = PostHandler
        self.status, self.headers, self.accepted = 200, {}, []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def __exit__(self, *_):
        self.may_answer.set()
        super().__exit__()


def target(folder, url, kind="json", name="ops", **keys):
    """It always has a URL, so no test can reach a real service."""
    keys["url_file"] = secret_file(folder / f"{name}.url", f"{url}/{SECRET}\n" if kind != "alertmanager" else url)
    if kind == "pagerduty":
        keys["routing_key_file"] = secret_file(folder / f"{name}.key", SECRET)
    return Notify(name=name, type=kind, cluster="hall1", **keys)


def as_toml(*targets):
    tables = [one.model_dump(mode="json", exclude_unset=True) for one in targets]
    return "".join("[[notify]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in table.items()) for table in tables)


def event(kind, summary="", node=None, job_id=None, incident=None, **details):
    return Event(kind=kind, summary=summary or kind, node=node, job_id=job_id, incident=incident, details=details)


class SendersOnHistory:
    def __init__(self, folder):
        self.folder = folder / "notify"
        self.store = Store(folder / "history.sqlite")
        self.complaints = []
        self.senders = Senders(self.folder, folder / "history.sqlite", self.complaints.append)

    def follow(self, *targets):
        self.senders.follow(targets, self.store)

    def add(self, *events):
        self.store.add(events)
        self.senders.wake()

    def saved(self, one):
        return backlog_file(self.folder, one).load()

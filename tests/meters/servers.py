"""Real servers on loopback, and ways to read a meter."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from pydantic import TypeAdapter

from slurm_power.config.meters import Meter
from slurm_power.meters.helper import source_for
from slurm_power.meters.reading import MeterError

_meter = TypeAdapter(Meter)


def meter(kind, **keys):
    return _meter.validate_python({"type": kind, **keys})


@contextlib.contextmanager
def reader(settings):
    """Gives a function that takes one reading. The connection lasts between calls."""
    source = source_for(settings)
    with asyncio.Runner() as runner:
        try:
            yield lambda: runner.run(source.read())
        finally:
            runner.run(source.aclose())


def read(settings):
    with reader(settings) as read_once:
        return read_once()


def failure(settings):
    with pytest.raises(MeterError) as caught:
        read(settings)
    assert "; " in str(caught.value), "it names no next step"
    return str(caught.value)


def until(what, holds, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while True:
        with contextlib.suppress(MeterError):
            if found := holds():
                return found
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(0.02)


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def secret_file(path, text):
    path.touch(0o600)
    path.write_text(text)
    return path


@contextlib.contextmanager
def running(name, *arguments, **options):
    if not (program := shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")):
        pytest.skip(f"{name} is not installed; run `make test-packages`")
    with subprocess.Popen([program, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def certificate(folder, name, issuer=None):
    """Gives the certificate's file, with its key beside it."""
    path = folder / f"{name}.pem"
    argv = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
    argv += ["-subj", f"/CN={name}", "-out", path, "-keyout", path.with_suffix(".key")]
    if issuer:
        argv += ["-CA", issuer, "-CAkey", issuer.with_suffix(".key")]
        argv += ["-addext", f"subjectAltName={'IP' if name[0].isdigit() else 'DNS'}:{name}"]
    subprocess.run(argv, check=True, capture_output=True)
    return path


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        web, path = self.server, self.path.partition("?")[0]
        web.requests.append((path, self.client_address[1]))
        page = web.pages.get(path)
        if web.login and self.headers["Authorization"] != web.login:
            self.answer(b"", 401)
        elif page is None:
            self.answer(b"", 404)
        elif callable(page):
            page(self)
        else:
            self.answer(page if isinstance(page, bytes) else json.dumps(page).encode())

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Web(ThreadingHTTPServer):
    """`pages` holds, by path: JSON, the bytes of a body, or a function of the handler."""

    def __init__(self, certificate_file=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.requests, self.login = {}, [], None
        self.url = f"{'https' if certificate_file else 'http'}://127.0.0.1:{self.server_port}"
        if certificate_file:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate_file, certificate_file.with_suffix(".key"))
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def redfish(self, page, path="/m", **keys):
        self.pages[path] = page
        return meter("redfish", url=self.url + path, **keys)


def trickle(start):
    """A page that never ends, yet is never silent for long."""

    def page(handler):
        handler.wfile.write(start)
        while True:
            handler.wfile.write(b" ")
            time.sleep(0.02)

    return page


def power(watts):
    return {"PowerWatts": {"Reading": watts}}

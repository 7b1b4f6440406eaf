import base64
import contextlib
import gc
import gzip
import os
import socket
import threading

import pytest

from slurm_power.meters.reading import MeterError
from tests.meters.servers import Web, certificate, failure, meter, power, read, reader, secret_file, trickle

BODY = b'{"PowerWatts": {"Reading": 412}}'
OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def raw(reply):
    def page(handler):
        handler.close_connection = True
        handler.wfile.write(reply)

    return page


def redirect(location):
    return lambda handler: handler.answer(b"", 308, Location=location)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls"), "site")


def test_tls_is_verified(authority, tmp_path):
    own = certificate(tmp_path, "127.0.0.1", authority)
    with Web(own) as web:
        assert "certificate is not trusted" in failure(web.redfish(power(412)))
        assert "set ca_file" in failure(web.redfish(power(412), ca_file=certificate(tmp_path, "stranger")))
        assert "holds no certificate" in failure(web.redfish(power(412), ca_file=own.with_suffix(".key")))
        assert "cannot read" in failure(web.redfish(power(412), ca_file=tmp_path / "gone"))
        assert web.requests == []
        assert read(web.redfish(power(412), ca_file=authority)).watts == 412
        assert read(web.redfish(power(412), ca_file=own)).watts == 412


def test_the_name_in_the_certificate_must_match(authority, tmp_path):
    with Web(certificate(tmp_path, "pdu7", authority)) as web:
        assert "set tls_name" in failure(web.redfish(power(412), ca_file=authority))
        assert "set tls_name" in failure(web.redfish(power(412), ca_file=authority, tls_name="pdu8"))
        assert read(web.redfish(power(412), ca_file=authority, tls_name="pdu7")).watts == 412


def test_a_port_that_is_shut_or_has_no_tls(web, port):
    assert "cannot reach it (Connection refused)" in failure(meter("redfish", url=f"http://127.0.0.1:{port}/"))
    settings = meter("redfish", url=web.url.replace("http", "https"), timeout_s=1)
    assert failure(settings).startswith(("TLS failed", "no whole answer"))  # It may wait for a line's end.


def test_a_refused_login_is_not_tried_for_ever_but_a_new_password_is(web, tmp_path):
    web.login = "Basic " + base64.b64encode("me:sécret".encode()).decode()
    password = secret_file(tmp_path / "password", "wrong")
    with reader(web.redfish(power(412), username="me", password_file=password)) as read_once:
        for _ in range(6):
            with pytest.raises(MeterError, match="HTTP 401"):
                read_once()
        assert len(web.requests) == 3
        password.write_text("\ufeffsécret\r\n")
        assert read_once().watts == 412


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.chmod(0o640), "has mode 640, so others can use it; run chmod 600"),
        (lambda path: path.unlink(), "No such file or directory; correct password_file"),
        (lambda path: path.write_text("\n"), "one line"),
        (lambda path: path.write_text("me\nhunter2\n"), "one line"),
        (lambda path: path.write_text("hunter2", "utf-16"), "as UTF-8"),
        (lambda path: path.write_text("hunter2" * 2000), "under 8 kB"),
        (lambda path: (path.unlink(), os.mkfifo(path, 0o600)), "not a plain file"),
    ],
)
def test_a_bad_secret_file(web, tmp_path, spoil, message):
    spoil(password := secret_file(tmp_path / "password", "hunter2"))
    found = failure(web.redfish(power(412), username="me", password_file=password))
    assert message in found
    assert "hunter2" not in found
    assert web.requests == []


def test_one_connection_serves_many_readings(web):
    with reader(web.redfish(power(412))) as read_once:
        assert [read_once().watts for _ in range(3)] == [412] * 3
    assert len({port for _, port in web.requests}) == 1


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"content-length: 32\r\n\r\n" + BODY,
        b"HTTP/1.0 200 OK\n\n" + BODY,
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK + b"Connection: close\r\n\r\n" + BODY,
        CHUNKED + b"a;x=y\r\n%b\r\n16\r\n%b\r\n0\r\nTrailer: 1\r\n\r\n" % (BODY[:10], BODY[10:]),
    ],
    ids=["length", "old", "interim", "chunked"],
)
def test_each_framing_from_a_server_that_hangs_up(web, reply):
    with reader(web.redfish(raw(reply))) as read_once:
        assert [read_once().watts for _ in range(3)] == [412] * 3


@pytest.mark.parametrize(
    "reply",
    [
        b"\r\n" + OK + b"Content-Length: 32\r\n\r\n" + BODY,
        b"HTTP/1.1 200 OK\nContent-Length: 32\n\n" + BODY,
        OK + b"Transfer-Encoding: identity\r\n\r\n" + BODY,
        OK + b"Content-Length : 32\r\n\r\n" + BODY,
        OK + b"Transfer-Encoding : chunked\r\n\r\n20\r\n%b\r\n0\r\n\r\n" % BODY,
    ],
    ids=["blank line", "LF", "identity", "space after length", "space after encoding"],
)
def test_sloppy_http_is_read(web, reply):
    with reader(web.redfish(raw(reply))) as read_once:
        assert [read_once().watts for _ in range(3)] == [412] * 3


@pytest.mark.parametrize(
    "reply",
    [
        OK + b"Server : x\r\n\r\n" + BODY,
        OK + b"no colon\r\n\r\n" + BODY,
        OK + b"Content-Length: 32\r\n" * 2 + b"\r\n" + BODY,
        OK + b"Transfer-Encoding: identity\r\nContent-Length: 32\r\n\r\n" + BODY,
        CHUNKED + b"20\n%b\n0\n\n" % BODY,
        b"HTTP/1.1  200 OK\r\n\r\n" + BODY,
    ],
    ids=["space", "no colon", "two lengths", "identity and length", "LF in chunks", "two spaces"],
)
def test_the_sloppy_http_that_the_manual_says_is_refused(web, reply):
    assert "not HTTP" in failure(web.redfish(raw(reply)))


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"SSH-2.0-OpenSSH\r\n", "not HTTP"),
        (OK + b"Content-Length: -1\r\n\r\n", "not HTTP"),
        (OK + b"A: b\r\n" * 1000, "not HTTP"),
        (OK + b"A" * 100_000, "not HTTP"),
        (CHUNKED + b"1\r\nab\r\n", "not HTTP"),
        (OK + b"Content-Length: 99\r\n\r\n" + BODY, "cut short"),
        (OK + b"Content-Length: 2000000\r\n\r\n" + b" " * 2_000_000, "over 1 MB"),
        (CHUNKED + b"200000\r\n" + b" " * 2_000_000, "over 1 MB"),
        (OK + b"\r\n" + b" " * 2_000_000, "over 1 MB"),
        (b"HTTP/1.1 503 Busy\r\n\r\n" + BODY, "HTTP 503; if that lasts, check the server"),
    ],
    ids=range(10),
)
def test_a_broken_reply(web, reply, message):
    assert message in failure(web.redfish(raw(reply)))


@pytest.mark.parametrize("start", [b"HTTP/1.1 200", OK + b"Slow:", OK + b"Content-Length: 999999\r\n\r\n" + BODY])
def test_a_server_that_trickles_meets_the_deadline(web, start):
    assert "no whole answer in 0.2 s" in failure(web.redfish(trickle(start), timeout_s=0.2))


def test_a_trickle_that_cannot_become_http_is_refused_before_the_deadline(web):
    assert "not HTTP" in failure(web.redfish(trickle(b"HTTP/1.1")))


def test_a_compressed_reply_is_never_inflated(web):
    reply = OK + b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(BODY + b" " * 50_000_000)
    assert "not JSON" in failure(web.redfish(raw(reply)))


def test_no_proxy_is_taken_from_the_environment(web, monkeypatch):
    with Web() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert read(web.redfish(power(412))).watts == 412
        assert proxy.requests == []


def test_a_tls_handshake_that_times_out_leaves_no_socket_open(authority):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/"
        with reader(meter("redfish", url=url, ca_file=authority, timeout_s=0.5)) as read_once:
            gc.disable()  # A long-lived helper seldom collects its old objects.
            try:
                with pytest.raises(MeterError, match="no whole answer"):
                    read_once()
                with silent.accept()[0] as connection:
                    connection.settimeout(10)
                    while connection.recv(65_536):
                        pass
            finally:
                gc.enable()


def test_a_server_that_hangs_after_the_tls_handshake_is_not_left_connected(authority, tmp_path):
    own, has_ended = certificate(tmp_path, "127.0.0.1", authority), threading.Event()

    def page(handler):
        with contextlib.suppress(OSError):
            while socket.socket.recv(handler.connection, 65_536):  # Below TLS, so a polite goodbye gets no answer.
                pass
        has_ended.set()

    with Web(own) as web, reader(web.redfish(page, ca_file=authority, timeout_s=1)) as read_once:
        with pytest.raises(MeterError, match="no whole answer"):
            read_once()
        assert has_ended.wait(10)


def test_a_cookie_is_neither_sent_back_nor_logged(web, caplog):
    caplog.set_level("DEBUG")
    cookies = []

    def page(handler):
        cookies.append(handler.headers["Cookie"])
        handler.answer(BODY, **{"Set-Cookie": "a=b", "set-cookie": "hunter2,x=y"})

    web.pages["/m"] = page
    with reader(meter("redfish", url=f"http://localhost:{web.server_port}/m")) as read_once:
        assert [read_once().watts, read_once().watts] == [412, 412]
    assert (cookies, "hunter2" in caplog.text) == ([None, None], False)


def test_a_redirect_is_followed_and_remembered(web):
    web.pages["/m/"] = power(412)
    with reader(web.redfish(redirect(web.url + "/m/"))) as read_once:
        assert [read_once().watts, read_once().watts] == [412, 412]
    assert [path for path, _ in web.requests] == ["/m", "/m/", "/m/"]
    assert "redirects more than 3 times" in failure(web.redfish(redirect("/m")))


def test_no_redirect_or_link_leads_to_another_server(web):
    with Web() as other:
        for page in (redirect(other.url), {"Metrics": {"@odata.id": other.url.removeprefix("http:")}}):
            assert "points to another server" in failure(web.redfish(page))
        assert other.requests == []


def test_a_server_that_repeats_the_login_gets_it_into_no_message(web, tmp_path):
    def page(handler):
        handler.answer(b'{"Metrics": {"@odata.id": "ftp:/hunter2/%b"}}' % handler.headers["Authorization"].encode())

    found = failure(web.redfish(page, username="me", password_file=secret_file(tmp_path / "password", "hunter2")))
    assert "another server, ftp:/***/Basic ***;" in found

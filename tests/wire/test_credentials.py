"""Questions with no MUNGE. tests/docker/test_auth_slurm.py has those that need a real SACK socket."""

import base64
import json
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from slurm_power.config.load import load_contact
from slurm_power.errors import SlurmPowerError
from slurm_power.recorder.queries import QueryHandler
from slurm_power.setup import config_source as fetch_module
from slurm_power.setup.config_source import fetch
from slurm_power.wire import munge, tokens
from slurm_power.wire import tokens as signers
from slurm_power.wire.key import create_key
from slurm_power.wire.messages import FetchQuery, JobQuery, RpcResponse, decode, encode
from slurm_power.wire.rpc import CHALLENGE_BYTES, WANTS_CHALLENGE, RpcServer, ask
from slurm_power.wire.sockets import wait
from slurm_power.wire.tokens import CredentialError, bound_to

HOST = "127.0.0.1"
SLURM_KEY = bytes(range(64))
OURS = b"slurm-power-key 1 " + b"ab" * 32 + b"\n"


@pytest.fixture(autouse=True)
def no_services(monkeypatch, tmp_path):
    def absent(*_, **__):
        raise CredentialError("no munged")

    monkeypatch.setattr(signers, "RUN", tmp_path / "run")
    monkeypatch.setattr(munge, "seal", absent)
    monkeypatch.setattr(munge, "unseal", absent)


@pytest.fixture
def host(tmp_path, port):
    """Makes a host's /etc/slurm, with the keys that it is given."""

    def make(name, files):
        folder = tmp_path / name
        folder.mkdir()
        for file, content in files.items():
            create_key(folder / file, content)
        (folder / "power.toml").write_text(
            f'[controller]\nquery_port = {port}\n[paths]\nkey = "{folder}/ours"\nrun = "a slip"\n'
            f'[slurm]\nconf = "{folder}/slurm.conf"\n'
        )
        return load_contact(folder / "power.toml")

    return make


@pytest.fixture
def serve(port):
    """Starts a server, and returns the requests that it acts on."""
    stop, received = threading.Event(), []

    def start(config, answer=lambda caller, _: {"uid": caller.uid}):
        server = RpcServer(config, port, JobQuery | FetchQuery)

        def run():
            while not stop.is_set():
                wait([server], 0.05)
                server.serve(lambda caller, question: received.append(question) or answer(caller, question))

        threading.Thread(target=run, daemon=True).start()
        return received

    yield start
    stop.set()


def who(config):
    return ask("it", [HOST], config.controller.query_port, config, JobQuery("7"))["uid"]


def jwks(*keys):
    listed = [{"k": base64.urlsafe_b64encode(secret).decode().rstrip("="), **more} for secret, more in keys]
    return json.dumps({"keys": listed}).encode()


ROTATING = jwks((b"x" * 32, {"exp": 1}), (SLURM_KEY, {"exp": time.time() + 86_400}), (b"n" * 32, {"use": "default"}))


@pytest.mark.parametrize(
    ("controller", "caller"),
    [
        ({"ours": OURS}, {"ours": OURS}),
        ({"slurm.key": SLURM_KEY}, {"slurm.key": SLURM_KEY}),
        ({"ours": OURS, "slurm.key": SLURM_KEY}, {"ours": OURS.replace(b"ab", b"cd"), "slurm.key": SLURM_KEY}),
        ({"slurm.jwks": ROTATING}, {"slurm.key": SLURM_KEY}),
        ({"slurm.key": b"n" * 32}, {"slurm.jwks": ROTATING, "slurm.key": SLURM_KEY}),
        ({"slurm.key": SLURM_KEY}, {"slurm.jwks": ROTATING}),
    ],
    ids=[
        *("the cluster key", "Slurm's key", "after a stale cluster key"),
        *("an older key of a set", "a set's default", "a default that the controller has yet to get"),
    ],
)
def test_a_holder_of_a_key_needs_no_service(host, serve, controller, caller):
    received = serve(host("controller", controller))
    assert who(host("caller", caller)) == os.geteuid()
    assert received == [JobQuery("7")]


@pytest.mark.parametrize(
    ("controller", "secret"),
    [
        ({"slurm.key": SLURM_KEY}, b"y" * 32),
        ({"slurm.jwks": ROTATING}, b"x" * 32),
        ({"slurm.jwks": jwks((b"n" * 32, {})), "slurm.key": SLURM_KEY}, SLURM_KEY),
        ({"slurm.jwks": b"[", "slurm.key": SLURM_KEY}, SLURM_KEY),
    ],
    ids=["another cluster's", "an expired one", "one that a set has replaced", "a damaged set"],
)
def test_other_keys_are_refused(host, serve, controller, secret):
    received = serve(host("controller", controller))
    with pytest.raises(CredentialError, match=r"refuses the credential from \S+/caller/slurm.key: .* same key"):
        who(host("caller", {"slurm.key": secret}))
    assert received == []


def test_a_daemon_that_began_with_munge_socket_does_not_blame_the_keys(host, serve):
    config = host("controller", {"slurm.key": SLURM_KEY})
    serve(config.model_copy(update={"slurm": config.slurm.model_copy(update={"munge_socket": "/old"})}))
    with pytest.raises(CredentialError, match=r"started with munge_socket.*; .*restart them"):
        who(host("caller", {"slurm.key": SLURM_KEY}))


@pytest.mark.parametrize(("content", "mode"), [(SLURM_KEY, 0o604), (b"short", 0o600)])
def test_a_key_that_others_could_read_or_guess_is_not_trusted(host, content, mode):
    config = host("controller", {"slurm.key": content})
    config.slurm.conf.with_name("slurm.key").chmod(mode)
    assert list(signers.signers(config)) == []


def test_a_sackd_that_has_died_is_named(host, serve):
    serve(host("controller", {"slurm.key": SLURM_KEY}))
    (signers.RUN / "slurm").mkdir(parents=True)
    (signers.RUN / "slurm/sack.socket").touch()
    with pytest.raises(CredentialError, match=r"slurm/sack.socket: Connection refused; start this host's sackd"):
        who(host("login", {}))


def test_another_clusters_sackd_is_asked_but_never_believed(host):
    config, path = host("login", {}), signers.RUN / "slurm-other/sack.socket"
    path.parent.mkdir(parents=True)
    path.touch()
    assert list(signers.signers(config)) == [tokens.Sack(path)]
    assert list(signers._trusted(config)) == []


def exchange(port, request):
    with socket.create_connection((HOST, port), 30) as connection, connection.makefile("rb") as stream:
        connection.sendall(WANTS_CHALLENGE)
        connection.sendall(request(stream.read(CHALLENGE_BYTES)))
        connection.shutdown(socket.SHUT_WR)
        return decode(stream.read(), RpcResponse)


def test_a_token_serves_one_question_on_one_connection(host, serve, port):
    config = host("controller", {"ours": OURS})
    received, (signer,), question, sent = serve(config), signers.signers(config), encode(JobQuery("7")), []

    def signed(challenge):
        sent.append(signer.sign(bound_to("question", challenge, question)) + b"\n" + question)
        return sent[-1]

    assert exchange(port, signed).data == {"uid": os.geteuid()}
    refused = [
        lambda _: sent[0],
        lambda challenge: signed(challenge).replace(question, encode(JobQuery("8"))),
        lambda challenge: signer.sign(bound_to("answer", challenge, question)) + b"\n" + question,
        lambda challenge: signed(challenge).replace(b"\n", b"\0.e30.x\n", 1),
        lambda _: b"a.b.c\n" + question,
        lambda _: b"\xff" * 100,
    ]
    assert [exchange(port, request).is_credential_refused for request in refused] == [True] * len(refused)
    assert received == [JobQuery("7")]


def test_a_daemon_of_an_earlier_release_is_asked_through_munge(host, port, monkeypatch):
    monkeypatch.setattr(munge, "seal", lambda payload, _: b"MUNGE:" + payload)
    with socket.create_server((HOST, port)) as listener, ThreadPoolExecutor() as pool:
        asked = pool.submit(who, host("caller", {"ours": OURS}))
        listener.settimeout(30)
        with listener.accept()[0] as connection:
            assert connection.recv(1) == WANTS_CHALLENGE
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            request = stream.read()
            connection.sendall(encode(RpcResponse(data={"uid": 5})))
        assert (asked.result(), request) == (5, b"MUNGE:" + encode(JobQuery("7")))


@pytest.fixture
def recorder(host, serve):
    """The answers that it has sent."""
    config, sent = host("controller", {"ours": OURS, "slurm.key": SLURM_KEY}), []
    answers = QueryHandler(None, None, None, SimpleNamespace(current=config, text="the config"))
    serve(config, lambda caller, question: sent.append(answers(caller, question)) or sent[-1])
    return sent


def test_a_node_fetches_the_key_before_its_slurmd_runs_and_nobody_else_can_read_it(host, recorder):
    fetched = fetch(HOST, host("node", {"slurm.key": SLURM_KEY}), with_key=True)
    assert (fetched.config_text, fetched.key) == ("the config", OURS)
    (answer,) = recorder
    assert b"abab" not in answer["sealed"] + tokens.unchecked_claims(answer["token"]).payload


def test_a_node_that_has_yet_to_get_a_sets_new_default_can_check_the_answer(host, recorder, tmp_path):
    create_key(tmp_path / "controller/slurm.jwks", ROTATING)
    assert fetch(HOST, host("node", {"slurm.key": SLURM_KEY}), with_key=True).key == OURS


@pytest.fixture
def sockets(monkeypatch):
    """Makes SACK sockets under /run. Those that are alive sign with Slurm's key."""
    key, alive = tokens.KeyFile(None, SLURM_KEY), set()

    def call(sack, request, body):
        if sack.path not in alive:
            raise ConnectionRefusedError(0, "Connection refused")
        if request == tokens._SACK_VERIFY:
            return bytes(4) if key.has_signed(body[4:-1]) else b""
        claims = json.dumps({"uid": os.geteuid(), "context": "sack", "payload": base64.b64encode(body[8:]).decode()})
        text = b"e30." + tokens._to_base64url(claims.encode())
        return bytes(4) + text + b"." + tokens._signature(SLURM_KEY, text)

    def make(folder, *, is_alive=True):
        path = signers.RUN / folder / "sack.socket"
        path.parent.mkdir(parents=True)
        path.touch()
        if is_alive:
            alive.add(path)
        return path

    monkeypatch.setattr(tokens.Sack, "_call", call)
    return make


def test_a_socket_that_a_dead_slurmd_left_on_the_controller_does_not_stop_a_fetch(host, recorder, sockets):
    sockets("slurm", is_alive=False)
    sockets("slurmctld")
    assert fetch(HOST, host("login", {}), with_key=True).key == OURS


def test_a_controller_with_no_socket_to_sign_its_answer_is_not_taken_for_an_impostor(host, recorder, sockets):
    sockets("slurm-ours")
    with pytest.raises(SlurmPowerError, match=r"no SACK socket on the controller answers.*start slurmctld"):
        fetch(HOST, host("login", {}), with_key=True)


def test_root_on_a_host_with_a_sackd_for_each_cluster_is_told_to_name_one(host, recorder, sockets, monkeypatch):
    login, ours, controllers = host("login", {}), sockets("slurm-ours"), [tokens.Sack(sockets("elsewhere"))]
    here, caller = signers._sacks, threading.current_thread()
    monkeypatch.setattr(signers, "_sacks", lambda: here() if threading.current_thread() is caller else controllers)
    with pytest.raises(SlurmPowerError, match=r"is not root's.*SLURM_SACK_SOCKET"):
        fetch(HOST, login, with_key=True)
    monkeypatch.setenv("SLURM_SACK_SOCKET", str(ours))
    assert fetch(HOST, login, with_key=True).key == OURS


@pytest.mark.parametrize("fault", ["an earlier answer", "another config", "a user's token", "no proof"])
def test_a_fetch_believes_only_roots_answer_to_itself(host, recorder, monkeypatch, fault):
    node = host("node", {"slurm.key": SLURM_KEY})
    fetch(HOST, node, with_key=True)

    def changed(*arguments):
        answer = ask(*arguments)
        with monkeypatch.context() as patch:
            patch.setattr(os, "geteuid", lambda: 54_321)
            users = next(signers.signers(node)).sign(tokens.unchecked_claims(answer["token"]).payload)
        return {
            "an earlier answer": recorder[0],
            "another config": answer | {"config": "mine"},
            "a user's token": answer | {"token": users},
            "no proof": {"config": "mine"},
        }[fault]

    monkeypatch.setattr(fetch_module, "ask", changed)
    with pytest.raises(SlurmPowerError, match="is not root's"):
        fetch(HOST, node, with_key=True)

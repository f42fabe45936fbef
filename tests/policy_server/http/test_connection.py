import json
import select
import socket
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from spar.policy_server.http.connection import MAX_BODY_BYTES
from tests import rig, tasks


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    workspace = rig.make_workspace(tmp_path_factory.mktemp("served"), tasks.linear(1), {})
    with rig.serving(workspace.folder) as (_, url):
        yield int(url.rpartition(":")[2])


@pytest.fixture
def wire(port):
    with socket.create_connection(("127.0.0.1", port), 60) as wire:
        yield wire


def head(length, *more):
    return "\r\n".join(
        ["POST /v1/act HTTP/1.1", "host: x", *[f"content-length: {length}"] * bool(length), *more, "\r\n"]
    ).encode()


def act(x, *headers):
    body = b'{"observation": [%d]}' % x
    return head(len(body), *headers) + body


def reply(wire, method="POST"):
    response = HTTPResponse(wire, method=method)
    response.fp = wire.makefile("rb", buffering=0)  # so that it reads nothing of the next
    response.begin()
    body = b""
    while response.length:
        body += response.read(response.length)
    return response.status, json.loads(body or "{}").get("action")


def test_pipelined_requests_are_answered_in_order(wire):
    wire.sendall(b"".join(act(x) + b"GET /healthz HTTP/1.1\r\n\r\n" * (x % 3 == 0) for x in range(30)))
    replies = [reply(wire) for _ in range(40)]
    assert [action for _, action in replies if action] == [[x] for x in range(30)]
    assert {status for status, _ in replies} == {200}


def test_a_request_may_come_byte_by_byte_or_in_chunks(wire):
    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in act(7):
        wire.sendall(bytes([byte]))
    wire.sendall(head(0, "transfer-encoding: chunked") + b'5\r\n{"obs\r\nf\r\nervation": [8]}\r\n0\r\nx: y\r\n\r\n')
    assert [reply(wire), reply(wire)] == [(200, [7]), (200, [8])]


def test_a_client_that_waits_to_be_asked_for_its_body_is_asked(wire):
    start, _, body = act(3, "expect: 100-continue").partition(b"\r\n\r\n")
    wire.sendall(start + b"\r\n\r\n")
    assert wire.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.sendall(body)
    assert reply(wire) == (200, [3])


def test_an_offer_to_upgrade_is_declined_and_the_request_answered(wire):
    for x in (1, 2):
        wire.sendall(act(x, "connection: Upgrade, HTTP2-Settings", "upgrade: h2c"))
        assert reply(wire) == (200, [x])


def test_a_reply_to_head_has_no_body(wire):
    wire.sendall(b"HEAD /healthz HTTP/1.1\r\n\r\n" + act(1))
    assert [reply(wire, "HEAD")[1], reply(wire)] == [None, (200, [1])]


@pytest.mark.parametrize("how", ["header", "version", "half closed"])
def test_a_last_request_is_answered_and_the_connection_closed(wire, how):
    wire.sendall({"header": act(1, "connection: close"), "version": act(1).replace(b"1.1", b"1.0")}.get(how, act(1)))
    if how == "half closed":
        wire.shutdown(socket.SHUT_WR)
    assert (reply(wire), wire.recv(1)) == ((200, [1]), b"")


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"\x16\x03\x01 not HTTP", 400),
        (head(5, "content-length: 6"), 400),
        (b"GET / HTTP/1.1\r\nx: " + b"y" * 2**16, 431),
    ],
    ids=["tls", "two lengths", "endless head"],
)
def test_what_is_not_http_is_refused(wire, request_, status):
    wire.sendall(request_)
    assert reply(wire)[0] == status


def test_a_body_over_the_limit_is_refused_before_it_is_read_and_the_connection_lives(wire):
    wire.sendall(head(MAX_BODY_BYTES + 1))
    assert reply(wire)[0] == 413
    wire.sendall(b" " * (MAX_BODY_BYTES + 1))
    wire.sendall(head(0, "transfer-encoding: chunked") + b"%x\r\n%s\r\n0\r\n\r\n" % (2**25, b" " * 2**25) + act(1))
    assert [reply(wire), reply(wire)] == [(413, None), (200, [1])]


def test_unfinished_large_bodies_are_bounded_and_starve_no_other_request(port, wire):
    def large():
        wire.sendall(head(2**20) + b'{"observation": [1]}'.ljust(2**20))
        return reply(wire)[0]

    with ExitStack() as stack:
        others = [stack.enter_context(socket.create_connection(("127.0.0.1", port), 60)) for _ in range(4)]
        for other in others:
            other.sendall(head(MAX_BODY_BYTES) + b" " * (MAX_BODY_BYTES - 1))
        for _ in range(50):  # each is a turn in which the server reads more of the others
            wire.sendall(act(1))
            assert reply(wire) == (200, [1])
        assert large() == 200
        (dropped,), _, _ = select.select(others, [], [], 60)
        assert reply(dropped)[0] == 503

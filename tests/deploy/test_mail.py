"""A letter and its reply get through whichever calls are lost, and whoever restarts."""

import asyncio
import os
import random
from contextlib import suppress

import pytest

from fedsim.deploy.mail import node as node_module
from fedsim.deploy.mail import office as office_module
from fedsim.deploy.mail.client import LinkError, proxy_for
from fedsim.deploy.mail.node import ResidentNode
from fedsim.deploy.mail.office import Office
from fedsim.deploy.mail.protocol import NodeCall, Wanted
from fedsim.deploy.packing import pack, unpack
from fedsim.deploy.site.node_folder import NodeFolder


@pytest.mark.parametrize("seed", range(5))
def test_lost_calls_and_restarts_corrupt_and_lose_nothing(monkeypatch, tmp_path, seed):
    rng, loop, offices, asked = random.Random(seed), asyncio.new_event_loop(), [Office(1)], []

    class Line:
        def post(self, route, body):
            if rng.random() < 0.2:
                raise LinkError
            news = loop.run_until_complete(offices[-1].call(0, unpack(NodeCall, body)))
            if rng.random() < 0.2:
                raise LinkError
            return pack(news)

    monkeypatch.setattr(node_module, "client_of", lambda folder: Line())
    monkeypatch.setattr(node_module, "ask", lambda path, data: asked.append(data) or data[::-1] * 2)
    monkeypatch.setattr(node_module, "FIRST_PIECE", 50)
    monkeypatch.setattr(node_module, "LARGEST_PIECE", 200)
    monkeypatch.setattr(office_module, "HOLD_SECONDS", 0)
    monkeypatch.setattr(office_module, "COLLECT_SECONDS", 0)
    node, letters = ResidentNode(NodeFolder(tmp_path)), [os.urandom(n) for n in (1, 50, 999, 150)]
    for name, letter in zip((b"a", b"b", b"c", b"d"), letters, strict=True):
        wanted = Wanted(letters=((0, name),))
        for _ in range(5000):
            found = loop.run_until_complete(offices[-1].collect(wanted))
            if found.replies:
                break
            if found.lacks:
                offices[-1].send(0, name, letter)
            if rng.random() < 0.03:
                offices.append(Office(1))
            if rng.random() < 0.03:
                node = ResidentNode(NodeFolder(tmp_path))
            with suppress(LinkError):
                node._call()
        assert found.replies == ((0, letter[::-1] * 2),)
        assert loop.run_until_complete(offices[-1].collect(wanted)) == found
    assert {*asked} == {*letters}
    loop.close()


def test_the_environments_proxy_serves_all_but_this_machine_and_its_exceptions(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    assert proxy_for("link.example.org:9092") is None
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.example.org:3128")
    monkeypatch.setenv("NO_PROXY", ".inside.example.org")
    assert proxy_for("link.example.org:9092") == "http://proxy.example.org:3128"
    assert proxy_for("link.inside.example.org:9092") is proxy_for("localhost:9092") is None

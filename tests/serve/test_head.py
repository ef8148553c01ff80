from types import SimpleNamespace

import pytest

from hachimi_ray.serve.deploy import api_key, head
from hachimi_ray.serve.http.gate import UNKNOWN_KEY
from tests.serve.conftest import api_over

pytestmark = pytest.mark.ray


def test_the_page_of_a_replica_that_stops_publishing_is_dropped(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(head, "time", SimpleNamespace(monotonic=lambda: clock.now))
    pages = head.Head()
    pages.put("stopped", "old")
    pages.put("running", "old")
    clock.now = 20
    pages.put("running", "new")
    assert pages.get() == {"stopped": "old", "running": "new"}
    clock.now = 40
    assert pages.get() == {"running": "new"}


def test_a_scrape_goes_on_while_the_actor_is_being_replaced(monkeypatch, caplog):
    def missing(name):
        raise ValueError("no such actor")

    monkeypatch.setattr(head.serve, "get_deployment_actor", missing)
    assert head.published_pages() == {}
    assert "other replicas' metrics" in caplog.text


def test_only_a_new_serve_run_of_this_application_changes_its_key_and_none_removes_it(monkeypatch):
    def after(submitted, driver):
        monkeypatch.setattr(api_key.ray_private, "serve_run_driver", lambda: driver)
        key.notice(submitted)
        return key.digest

    keys = {"first": UNKNOWN_KEY, "ended": UNKNOWN_KEY, "keyless": None, "keyed": b"hash", "rotated": b"new"}
    monkeypatch.setattr(api_key, "_key_digest_of", keys.get)
    key = api_key.LaterKey(1, "first")
    assert after(2, "first") is None  # `serve deploy`
    assert after(2, "keyed") is None  # of another application
    assert after(3, "ended") == UNKNOWN_KEY
    assert after(4, "keyless") is None
    assert after(5, "keyed") == after(6, "keyless") == after(7, "ended") == b"hash"
    assert after(8, "rotated") == b"new"
    assert api_key.updated_key(None, UNKNOWN_KEY, no_auth=True) is None
    assert api_key.updated_key(None, b"hash", no_auth=True) == b"hash"


def test_a_server_that_cant_tell_its_key_lets_no_request_in(actor):
    with api_over(actor, UNKNOWN_KEY) as http:
        for headers in ({}, {"Authorization": "Bearer unknown"}):
            reply = http.post("/v1/encode", json={"prompts": "a fox"}, headers=headers)
            assert reply.status_code == 401 and "without --non-blocking" in reply.text

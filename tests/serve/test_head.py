from types import SimpleNamespace

import pytest

from hachimi_ray.serve.deploy import head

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

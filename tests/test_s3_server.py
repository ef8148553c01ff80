"""The fault tests prove nothing unless these fixtures do what they say."""

import http.client
import random

import psutil

from hachimi_ray.location import Location


def injected(proxy, *requests):
    """Whether each unsigned request got the injected status rather than the server's own answer."""
    found = []
    for request in requests:
        connection = http.client.HTTPConnection("127.0.0.1", proxy.server_port)
        connection.request(*request.split())
        found.append(connection.getresponse().status == 503)
        connection.close()
    return found


def test_the_server_listens_on_loopback_alone(s3_server):
    sockets = psutil.Process(s3_server.pid).net_connections()
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}


def test_a_multipart_object_survives_a_proxy_that_fails_now_and_then(s3, flaky_s3):
    data = random.Random(0).randbytes(12 * 2**20)
    flaky_s3.fail_every(3, status=500)
    file = Location(s3) / "a folder" / "large.bin"
    file.write(data)
    assert file.read() == data
    assert file.use(lambda stream: stream.read_at(5, 1000)) == data[1000:1005]
    assert flaky_s3.failures > 0
    assert "bytes=1000-1004" in [request.range for request in flaky_s3.requests]


def test_the_proxy_fails_just_the_requests_that_it_is_told_to(flaky_s3):
    gets = ["GET /none/a"] * 4
    flaky_s3.fail_next(2)
    assert injected(flaky_s3, *gets) == [True, True, False, False]
    flaky_s3.fail_every(2)
    assert injected(flaky_s3, *gets) == [False, True, False, True]
    flaky_s3.fail_all(after=1, method="PUT", path="shards/")
    mixed = ["PUT /none/shards/a", "GET /none/shards/a", "PUT /none/index/a", "PUT /none/shards/b"]
    assert injected(flaky_s3, *mixed) == [False, False, False, True]
    flaky_s3.heal()
    assert injected(flaky_s3, "PUT /none/shards/c") == [False]

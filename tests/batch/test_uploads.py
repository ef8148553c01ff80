import logging
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pyarrow as pa
import pytest

from hachimi_ray.batch.steps.encode import Assignment, ShardWorker
from hachimi_ray.cluster.sizing import Pool
from hachimi_ray.location import Location

PARTS = 28  # more than pyarrow's 8 threads, and than the 25 connections that it allows by default


class SlowBucket(BaseHTTPRequestHandler):
    """Answers no part of an upload until all of them are under way."""

    protocol_version = "HTTP/1.1"  # which answers "Expect: 100-continue"

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.answer(b"<CompleteMultipartUploadResult><UploadId>1</UploadId></CompleteMultipartUploadResult>")

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while "Content-Length" not in self.headers and (size := int(self.rfile.readline(), 16)):
            self.rfile.read(size + 2)  # a chunk and its line end
        self.server.parts.add(self.path)
        if len(self.server.parts) < PARTS and not self.server.go.wait(60):
            self.server.took_turns = True
        self.server.go.set()
        self.answer(b"")

    def answer(self, body):
        self.send_response(200)
        self.send_header("Connection", "close")
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", PARTS)
    server = ThreadingHTTPServer(("127.0.0.1", 0), SlowBucket)
    server.parts, server.go, server.took_turns = set(), threading.Event(), False
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    settings = {"AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "key", "AWS_REGION": "us-east-1"}
    monkeypatch.setenv("HACHIMIMT_RETRY_SECONDS", "0")
    threads, ours = pa.io_thread_count(), logging.getLogger("hachimi_ray")
    monkeypatch.setattr(ours, "handlers", [])
    monkeypatch.setattr(ours, "level", ours.level)
    with mock.patch.dict(os.environ, settings, AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}"):
        yield server
    pa.set_io_thread_count(threads)
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_a_gpu_actor_uploads_all_parts_of_a_shard_at_once(bucket):
    root = Location("s3://bucket/store")
    ShardWorker(Assignment(None, root, "fp16", Pool(1, 1, 1, cpus=0, gpus=1), [], {}, None), mock.Mock())
    (root / "shard").write(*[bytes(10 << 20)] * PARTS)
    assert (len(bucket.parts), bucket.took_turns) == (PARTS, False)

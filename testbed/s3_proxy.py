"""An HTTP proxy on loopback that records S3 requests and fails those that a test names."""

import http.client
import itertools
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

ERROR_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    range: str | None
    failed: bool


class FlakyProxy(ThreadingHTTPServer):
    """Each `fail_*` call replaces the last, and takes `status`, and `method` and `path` (a substring) as filters."""

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self._lock = threading.Lock()
        self.heal()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def fail_next(self, count, **rule):
        self._fail(itertools.repeat(True, count), **rule)

    def fail_every(self, period, **rule):
        self._fail(itertools.cycle([False] * (period - 1) + [True]), **rule)

    def fail_all(self, after=0, **rule):
        """Let `after` matching requests pass, then fail them all."""
        self._fail(itertools.chain([False] * after, itertools.repeat(True)), **rule)

    def heal(self):
        self.fail_next(0)

    @property
    def failures(self):
        return sum(request.failed for request in self.requests)

    def _fail(self, verdicts, *, status=503, method=None, path=""):
        with self._lock:
            self._rule = verdicts, status, method, path

    def judge(self, method, path, byte_range):
        """Record a request, and give the status to fail it with, or None."""
        with self._lock:
            verdicts, status, only_method, only_path = self._rule
            failed = only_method in (None, method) and only_path in path and next(verdicts, False)
            self.requests.append(Request(method, path, byte_range, failed))
        return status if failed else None

    def handle_error(self, request, client_address):
        # Tests kill clients in mid-request.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self._body()
        if status := self.server.judge(self.command, unquote(self.path), self.headers["Range"]):
            error = f"<Error><Code>{ERROR_CODES[status]}</Code><Message>Injected fault</Message></Error>".encode()
            self._reply(status, [("Content-Type", "application/xml")], error)
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port, timeout=120)
        try:
            # Every header goes on as it came, Host included, since the signature covers them.
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            self._reply(response.status, response.getheaders(), response.read())
        finally:
            upstream.close()

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = relay

    def _body(self):
        """The body as it was sent, with its chunk framing if it has any."""
        if self.headers["Transfer-Encoding"] != "chunked":
            return self._exactly(int(self.headers.get("Content-Length", 0))) or None
        parts = []
        while size := int((line := self.rfile.readline()).partition(b";")[0] or b"0", 16):
            parts += [line, self._exactly(size + 2)]
        return b"".join([*parts, line, self._exactly(2)])

    def _exactly(self, size):
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionError("the client went away")
        return data

    def _reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        if not any(name.lower() == "content-length" for name, _ in headers):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

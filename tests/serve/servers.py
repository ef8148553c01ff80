"""Real servers for tests: the API under uvicorn in a thread, and `hachimi serve` in a process."""

import contextlib
import os
import queue
import re
import socket
import subprocess
import sys
import tempfile
import threading

import psutil
import uvicorn

from tests.processes import wait_for


@contextlib.contextmanager
def running(app):
    """Yields the URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


class Served:
    """`hachimi serve` on a free port. Leaving the block ends whatever it still runs."""

    def __init__(self, *arguments, env=None):
        self._errors = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "hachimi_ray", "serve", "--port", "0", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=self._errors,
            text=True,
            # On a busy machine, threads that wait for each other make the tiny model fifty times slower.
            env={**os.environ, "HACHIMIMT_THREADS": "1", **(env or {})},
        )

    def __enter__(self):
        lines = queue.Queue()
        threading.Thread(
            target=lambda: lines.put([self.process.stdout.readline() for _ in range(2)]), daemon=True
        ).start()
        try:
            self.ready_line, self.example = lines.get(timeout=300)
            assert self.ready_line.startswith("Ready at http://"), self.ready_line + self.stderr
        except BaseException:
            self.__exit__()
            raise
        self.url = re.search(r"http://\S+", self.ready_line)[0]
        return self

    def __exit__(self, *_):
        family = self.family()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.stdout.close()
        self._errors.close()

    @property
    def stderr(self):
        self._errors.seek(0)
        return self._errors.read()

    def family(self):
        if self.process.poll() is not None:
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def named(self, part):
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                if part in " ".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def replicas(self):
        return self.named("ServeReplica")

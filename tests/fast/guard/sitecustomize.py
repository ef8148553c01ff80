"""Stops a Python process from starting Ray or reaching another host.

`pytest --fast` imports this module and puts its folder on PYTHONPATH, so that child processes load it at start-up too.
Each attempt is also written to a file, which fails the test even if the code under test catches the error.
"""

import os
import sys

RAY_PROGRAMS = ("ray", "gcs_server", "raylet")
LOCAL_HOSTS = (None, "", "localhost", "::1", "::", "0.0.0.0", "0")


def violation(event, arguments):
    if event == "subprocess.Popen" and os.path.basename(os.fsdecode(arguments[0])) in RAY_PROGRAMS:
        return "This test starts Ray. Mark it with @pytest.mark.ray."
    if event == "socket.getaddrinfo":
        host = arguments[0] and os.fsdecode(arguments[0])
        if host not in LOCAL_HOSTS and not host.startswith("127."):
            return f"This test connects to {host}. Mark it with @pytest.mark.download."
    return None


def guard(event, arguments):
    if event in ("subprocess.Popen", "socket.getaddrinfo") and (message := violation(event, arguments)):
        with open(os.environ["FAST_TESTS_VIOLATIONS"], "a") as file:
            print(message, file=file)
        raise RuntimeError(message)


sys.addaudithook(guard)

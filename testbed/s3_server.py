"""A real S3 server on loopback: SeaweedFS where `weed` is on PATH, else moto."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pyarrow.fs as pafs

from hachimi_ray.errors import HachimiError
from hachimi_ray.serve.deploy.proxy import reserve_address

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "hush/Hush+HUSH",  # real ones have such characters too
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@dataclass(frozen=True)
class S3Server:
    kind: str
    ports: dict[str, int]
    pid: int

    @property
    def port(self):
        return self.ports["s3.port"]

    @property
    def environment(self):
        return {**CREDENTIALS, "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}

    def file_system(self):
        """A client that goes straight to the server, whatever the environment says."""
        return pafs.S3FileSystem(
            access_key=CREDENTIALS["AWS_ACCESS_KEY_ID"],
            secret_key=CREDENTIALS["AWS_SECRET_ACCESS_KEY"],
            region=CREDENTIALS["AWS_DEFAULT_REGION"],
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
            retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=1),
        )

    def new_bucket(self):
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.file_system().create_dir(name)
        return name


def _seaweedfs_command(free_port):
    names = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    settings = {
        **ports,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": ".",
        "s3": "true",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.peers": "none",  # no election to wait for
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 10_000,  # each bucket takes volumes of its own
        "volume.minFreeSpace": "64MiB",
    }
    return ["weed", "server", *(f"-{name}={value}" for name, value in settings.items())], ports


def _moto_command(free_port):
    port = free_port()
    return [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)], {"s3.port": port}


def _wait_until_writable(server, process, log):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", server.port), timeout=5).close()
            # SeaweedFS serves its first bucket at once, but stalls writes to others for its first 15 seconds.
            for _ in range(2):
                with server.file_system().open_output_stream(f"{server.new_bucket()}/ready") as stream:
                    stream.write(bytes(4096))
            return
        time.sleep(0.2)
    raise HachimiError(f"{server.kind} did not start:\n{log.read_text()[-3000:]}")


@contextlib.contextmanager
def running_server(folder):
    kind = "seaweedfs" if shutil.which("weed") else "moto"
    reserved, build = contextlib.ExitStack(), _seaweedfs_command if kind == "seaweedfs" else _moto_command
    command, ports = build(lambda: reserve_address("127.0.0.1", 0, reserved)[1])
    environment = {**os.environ, **CREDENTIALS, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    log = folder / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        server = S3Server(kind, ports, process.pid)
        _wait_until_writable(server, process, log)
        yield server
    finally:
        process.kill()
        process.wait()
        reserved.close()
        for name, port in ports.items():
            if name.endswith(".grpc"):  # SeaweedFS has no setting for where these go
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

"""Allowing one writer at a time, with `flock` on a local disk and with a lease on object storage."""

import contextlib
import fcntl
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from hachimi_ray.errors import HachimiError, StoreError
from hachimi_ray.location import Location

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0


@contextlib.contextmanager
def writer_lock(root: Location) -> Iterator[Callable[[], None]]:
    """Lock the store. Yields a function to call just before a commit or deletion; it raises if the lock was lost."""
    with contextlib.ExitStack() as stack:
        try:
            check = stack.enter_context(_flock(root) if root.is_local else _Lease(root).held())
        except OSError as error:
            fix = " Choose another folder, or fix its permissions." if root.is_local else ""
            raise StoreError(f"Can't write to {root}: {error}.{fix}") from None
        yield check


def _busy(root: Location) -> StoreError:
    return StoreError(f"Another run is writing to {root}. Wait for it to end, or stop it.")


@contextlib.contextmanager
def _flock(root: Location) -> Iterator[Callable[[], None]]:
    is_new = not os.path.lexists(root.path)
    os.makedirs(root.path, exist_ok=True)
    path = (root / ".hachimi-lock").path
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(root) from None
        if not os.fstat(file.fileno()).st_nlink:  # its last holder removed it while we opened it
            raise _busy(root)
        try:
            yield lambda: None  # the kernel keeps the lock for as long as this process lives
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
                if is_new:
                    os.rmdir(root.path)  # only succeeds if the run stored nothing


class _Lease:
    """A lock for object storage: an object that its holder keeps rewriting.

    A writer creates its own lease and then lists the others, so if two start together, at least one sees the other.
    A holder counts as alive while its lease keeps changing, so the machines' clocks need not agree.
    """

    def __init__(self, root: Location) -> None:
        self.root = root
        self.folder = root / "leases"
        self.file = self.folder / f"{uuid.uuid4().hex}.lease"
        self.seconds = float(os.environ.get("HACHIMIMT_LEASE_SECONDS", LEASE_SECONDS))

    def _renew(self) -> None:
        self.file.write(uuid.uuid4().hex.encode())

    def _others(self) -> dict[str, bytes]:
        leases = {}
        for info in self.folder.list():
            if info.base_name.endswith(".lease") and info.base_name != self.file.name:
                with contextlib.suppress(FileNotFoundError):
                    leases[info.base_name] = (self.folder / info.base_name).read()
        return leases

    def _remove_expired(self) -> None:
        first = now = self._others()
        if first:
            logger.info(
                f"{self.root} has another writer's lease. Waiting up to {self.seconds:.0f} s to see if it expires."
            )
        deadline = time.monotonic() + self.seconds
        while now and time.monotonic() < deadline:
            time.sleep(self.seconds / 20)
            now = self._others()
            if now.items() - first.items():
                raise _busy(self.root)
        for name in now:
            (self.folder / name).delete()

    def _keep_renewing(self, stop: threading.Event) -> None:
        while not stop.wait(self.seconds / 6):
            with contextlib.suppress(OSError):  # `_check` detects a lease that was lost this way
                self._renew()

    def _check(self) -> None:
        # Renewing keeps other writers waiting for a full lease period, which gives the commit that long to finish.
        self._renew()
        if self._others():
            raise HachimiError(
                f"This run lost its lease on {self.root} to another writer, and committed nothing. "
                "Run it again when that one ends: its shards will be reused."
            )

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        self._remove_expired()
        stop = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=(stop,), daemon=True)
        self._renew()
        renewer.start()
        try:
            if self._others():
                raise _busy(self.root)
            yield self._check
        finally:
            stop.set()
            renewer.join()
            with contextlib.suppress(OSError):  # if this fails, the lease expires by itself
                self.file.delete()

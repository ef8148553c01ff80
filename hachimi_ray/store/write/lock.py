"""The store's lock, which is `flock` on a local disk and a lease on object storage.

A writer (a run or `gc`) holds it alone. Exports to different places may hold it together. Each holder makes a file of
its own and then looks at the others, so if two start together, at least one sees the other.
"""

import contextlib
import fcntl
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from hachimi_ray.errors import HachimiError, StoreError
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location

logger = logging.getLogger(__name__)

LEASE_SECONDS = 60.0
_LOCK = ".hachimi-lock"
_WRITER = ""  # in place of an export's name

CheckLock = Callable[[], None]  # raises if the lock was lost


@contextlib.contextmanager
def writer_lock(root: Location) -> Iterator[CheckLock]:
    """Lock the store. Yields a function to call just before a commit or deletion."""
    with contextlib.ExitStack() as stack:
        try:
            check = stack.enter_context(_lock(root, _WRITER))
        except OSError as error:
            fix = " Choose another folder, or fix its permissions." if root.is_local else ""
            raise StoreError(f"Can't write to {root}: {error}.{fix}") from None
        yield check


@contextlib.contextmanager
def export_lock(root: Location, format: str, out: Location | None) -> Iterator[None]:
    """Keep out writers, and the same export by another process.

    A store that is read-only to this process can't be locked, so the caller must see that it has not changed meanwhile.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(_lock(root, digest([format, out and str(out)])[:12]))
        yield


def _lock(root: Location, holder: str) -> contextlib.AbstractContextManager[CheckLock]:
    return _flock(root, holder) if root.is_local else _Lease(root, holder).held()


def _busy(root: Location, holder: str) -> StoreError:
    who = f"Another run is writing to {root}" if holder == _WRITER else f"An export is reading {root}"
    return StoreError(f"{who}. Wait for it to end, or stop it.")


@contextlib.contextmanager
def _flock(root: Location, holder: str) -> Iterator[CheckLock]:
    is_new = not os.path.lexists(root.path)
    os.makedirs(root.path, exist_ok=True)
    path = (root / f"{_LOCK}{holder}").path
    with open(path, "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(root, holder) from None
        if not os.fstat(file.fileno()).st_nlink:  # its last holder removed it while we opened it
            raise _busy(root, holder)
        try:
            for other in (name.removeprefix(_LOCK) for name in os.listdir(root.path) if name.startswith(_LOCK)):
                if other != holder and _WRITER in (holder, other) and _is_held(root / f"{_LOCK}{other}"):
                    raise _busy(root, other)
            yield lambda: None  # the kernel keeps the lock for as long as this process lives
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
                if is_new:
                    os.rmdir(root.path)  # only succeeds if the run stored nothing


def _is_held(lock: Location) -> bool:
    try:
        with open(lock.path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _holder_of(lease: str) -> str:
    return lease.removesuffix(".lease")[:-32]


class _Lease:
    """A lock for object storage: an object that its holder keeps rewriting.

    A holder counts as alive while its lease keeps changing, so the machines' clocks need not agree.
    """

    def __init__(self, root: Location, holder: str) -> None:
        self.root, self.holder = root, holder
        self.folder = root / "leases"
        self.file = self.folder / f"{holder}{uuid.uuid4().hex}.lease"
        self.seconds = float(os.environ.get("HACHIMIMT_LEASE_SECONDS", LEASE_SECONDS))

    def _renew(self) -> None:
        self.file.write(uuid.uuid4().hex.encode())

    def _others(self) -> dict[str, bytes]:
        """The leases that keep this holder out."""
        leases = {}
        for name in (info.base_name for info in self.folder.list()):
            conflicts = self.holder == _WRITER or _holder_of(name) in (_WRITER, self.holder)
            if name.endswith(".lease") and name != self.file.name and conflicts:
                with contextlib.suppress(FileNotFoundError):
                    leases[name] = (self.folder / name).read()
        return leases

    def _remove_expired(self) -> None:
        first = now = self._others()
        if first:
            logger.info(f"{self.root} has another lease. Waiting up to {self.seconds:.0f} s to see if it expires.")
        deadline = time.monotonic() + self.seconds
        while now and time.monotonic() < deadline:
            time.sleep(self.seconds / 20)
            now = self._others()
            if renewed := now.items() - first.items():
                raise _busy(self.root, _holder_of(min(renewed)[0]))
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
    def held(self) -> Iterator[CheckLock]:
        self._remove_expired()
        stop = threading.Event()
        renewer = threading.Thread(target=self._keep_renewing, args=(stop,), daemon=True)
        self._renew()
        renewer.start()
        try:
            if others := self._others():
                raise _busy(self.root, _holder_of(min(others)))
            yield self._check
        finally:
            stop.set()
            renewer.join()
            with contextlib.suppress(OSError):  # if this fails, the lease expires by itself
                self.file.delete()

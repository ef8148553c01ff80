"""A container's CPU and memory limits, from cgroups of version 1 or 2."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")


def cpu_limit(proc: Path = PROC) -> float | None:
    """The cores that the tightest quota allows, or None without a quota."""
    limits = []
    for folder in _folders("cpu", proc):
        words = _read(folder / "cpu.max").split() or [
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        ]
        # An unlimited quota is written as "max" in version 2 and as "-1" in version 1.
        if all(word.isdecimal() for word in words):
            quota, period = map(int, words)
            limits.append(quota / period)
    return min(limits, default=None)


def memory_headroom(proc: Path = PROC) -> int | None:
    """The bytes left under the tightest memory limit, or None without a limit."""
    headrooms = []
    for folder in _folders("memory", proc):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if not limit.isdecimal():
            continue
        usage = _read(folder / "memory.current") or _read(folder / "memory.usage_in_bytes")
        stat = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        # Usage includes the page cache, which the kernel reclaims before it kills a process.
        cache = sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))
        headrooms.append(max(0, int(limit) - max(0, int(usage or 0) - cache)))
    return min(headrooms, default=None)


def _folders(controller: str, proc: Path) -> Iterator[Path]:
    """This process's cgroup and its visible ancestors, since a limit on any of them applies."""
    groups = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            groups["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            groups["cgroup"] = PurePosixPath(path)
    for line in _read(proc / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount, kind, options = fields[3], Path(fields[4]), fields[-3], fields[-1]
        if kind not in groups or (kind == "cgroup" and controller not in options.split(",")):
            continue
        # In a container, the process's own group is mounted as the root, but is listed under the host's path.
        group = groups[kind]
        below = group.relative_to(root) if group.is_relative_to(root) else PurePosixPath()
        yield from (mount / folder for folder in (below, *below.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""

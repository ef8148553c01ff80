import pytest

from hachimi_ray.hardware import cgroup


@pytest.fixture
def machine(tmp_path):
    """Writes a /proc/self and a cgroup tree; mounts are (root, folder, kind, options)."""

    def build(groups, mounts, files):
        lines = [
            f"37 36 0:33 {root} {tmp_path / folder} rw shared:9 - {kind} cgroup {options}"
            for root, folder, kind, options in [("/", "disk", "ext4", "rw"), *mounts]
        ]
        for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


def test_version_2_takes_the_tightest_limit_among_ancestors(machine):
    files = {
        "v2/pod/cpu.max": "250000 100000",
        "v2/pod/app/cpu.max": "400000 100000",
        "v2/pod/memory.max": 1000,
        "v2/pod/memory.current": 700,
        "v2/pod/memory.stat": "anon 400\nactive_file 100\ninactive_file 200",
        "v2/pod/app/memory.max": "max",
        "v2/other/cpu.max": "100000 100000",
    }
    proc = machine("0::/pod/app", [("/", "v2", "cgroup2", "rw")], files)
    assert cgroup.cpu_limit(proc) == 2.5
    assert cgroup.memory_headroom(proc) == 600


def test_version_1_finds_a_container_group_mounted_as_the_top(machine):
    files = {
        "cpu/cpu.cfs_quota_us": 150000,
        "cpu/cpu.cfs_period_us": 50000,
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 900,
        "memory/memory.stat": "inactive_file 5\ntotal_inactive_file 300",
    }
    mounts = [
        ("/docker/abc", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/docker/abc", "memory", "cgroup", "rw,memory"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    groups = "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/"
    proc = machine(groups, mounts, files)
    assert cgroup.cpu_limit(proc) == 3
    assert cgroup.memory_headroom(proc) == 400


def test_unlimited_groups_give_no_limit(machine):
    files = {
        "v2/cpu.max": "max 100000",
        "v2/memory.max": "max",
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
    }
    mounts = [("/", "v2", "cgroup2", "rw"), ("/", "cpu", "cgroup", "rw,cpu")]
    proc = machine("1:cpu:/\n0::/", mounts, files)
    assert (cgroup.cpu_limit(proc), cgroup.memory_headroom(proc)) == (None, None)


def test_a_system_without_cgroups_gives_no_limit(tmp_path):
    assert (cgroup.cpu_limit(tmp_path), cgroup.memory_headroom(tmp_path)) == (None, None)

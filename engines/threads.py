"""How many threads this process can really keep busy."""

import os
from collections.abc import Iterator
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """Count the physical cores that we may run on, or the container's CPU quota if that is less.

    ONNX Runtime's own default counts the host's cores, and its spinning threads quickly use up a small quota.
    loky's `cpu_count` would not do: it misses the quota of a nested cgroup, and takes 50 ms to import.
    """
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / siblings.format(cpu)) or f"cpu{cpu}" for cpu in allowed}
    return max(1, min([len(cores), *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    """Yield the CPU limit, in whole cores, of each cgroup from ours up to the root."""
    mount = root / "sys/fs/cgroup"
    groups = {Path()}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            groups |= {group, *group.parents}
    for group in groups:
        version_2 = _read(mount / group / "cpu.max").split()
        version_1 = [_read(mount / "cpu" / group / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
        for limit in (version_2, version_1):
            if len(limit) == 2 and all(part.isdigit() for part in limit):  # "max" and -1 mean no limit
                yield int(limit[0]) // int(limit[1])


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""

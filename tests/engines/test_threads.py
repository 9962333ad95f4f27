"""The default thread count follows affinity and the container's quota."""

import os

import pytest

from specdec.engines.threads import default_threads

SIBLINGS = {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)
}


@pytest.mark.parametrize(
    ("affinity", "files", "expected"),
    [
        (range(16), {}, 16),
        ([2, 5, 7], {}, 3),
        (range(16), SIBLINGS, 8),
        (range(16), {"sys/fs/cgroup/cpu.max": "max 100000"}, 16),
        (range(16), {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        (range(16), {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ([0, 1], {"sys/fs/cgroup/cpu.max": "800000 100000"}, 2),
        (range(16), {"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "300000 100000"}, 3),
        (range(16), {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "1000"}, 16),
        (
            range(16),
            {
                "proc/self/cgroup": "5:memory:/other\n4:cpu,cpuacct:/job",
                "sys/fs/cgroup/cpu/job/cpu.cfs_quota_us": "400000",
                "sys/fs/cgroup/cpu/job/cpu.cfs_period_us": "100000",
            },
            4,
        ),
    ],
)
def test_default_threads(tmp_path, monkeypatch, affinity, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinity), raising=False)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert default_threads(tmp_path) == expected


def test_the_decoder_sizes_its_pools_by_it(zoo, monkeypatch):
    from support.drafting import batch_of

    from specdec import runtime
    from specdec.engines.backends import choice

    monkeypatch.setattr(choice, "default_threads", lambda: 3)
    with runtime.Decoder(zoo.bundle("t5"), backend="onnxruntime-cpu") as decoder:
        sessions = batch_of(decoder).verifier.slots.backend._sessions.values()
        assert {session.get_session_options().intra_op_num_threads for session in sessions} == {3}

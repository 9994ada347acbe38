import os
from pathlib import Path

import numpy as np
import pytest
from conftest import open_device

import wgpu_runtime as wr


def cpu_ticks():
    return {
        int(thread.name): int((thread / "stat").read_text().rpartition(")")[2].split()[11])
        for thread in Path("/proc/self/task").iterdir()
    }


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has affinities")
def test_the_threads_that_compute_share_no_cpu(software_device):
    allowed, device = os.sched_getaffinity(0), open_device()
    if "llvmpipe" not in device.summary or len(allowed) < 2:
        pytest.skip("it takes llvmpipe and two CPUs")
    x = wr.tensor(np.ones((1024, 1024), np.float32), device)
    (x @ x).numpy()
    before = cpu_ticks()
    for _ in range(20):
        y = x @ x
    y.numpy()
    spent = {thread: ticks - before.get(thread, 0) for thread, ticks in cpu_ticks().items()}
    del spent[os.getpid()]
    first, second = map(os.sched_getaffinity, sorted(spent, key=spent.get)[-2:])
    assert not first & second
    assert first | second <= allowed == os.sched_getaffinity(0)

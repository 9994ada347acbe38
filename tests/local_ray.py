"""Runs code beside a Ray instance of its own, which speaks to nothing but loopback.

Each setting here switches off something that Ray 2.61 does by default. Look for new ones in its
source before raising that pin.
"""

import os
import tempfile
import textwrap
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from processes import script

_CLOSED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
    "RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED": "1",
    # On any system this means "bind to loopback". Else Ray finds its address by way of 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_CACHE": HF_HUB_CACHE,
}
#: Other tests keep the machine busy, which Ray must not take for a failure.
_PATIENT = {
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_agent_register_timeout_ms": "300000",
    "RAY_worker_register_timeout_seconds": "300",
    "RAY_health_check_failure_threshold": "100",
    "RAY_memory_monitor_refresh_ms": "0",
}
_START = """
import os, ray
ray.init(
    address="local",  # Never a cluster that is already there.
    include_dashboard=False,
    num_cpus=3,
    num_gpus=0,
    resources={"TPU": 0},  # Of a TPU, Ray would ask the cloud's metadata service.
    object_store_memory=400 << 20,
    _temp_dir=os.environ["HOME"],
)
assert ray.util.get_node_ip_address() in ("127.0.0.1", "::1")
"""


def on_local_ray(*sources):
    # Not pytest's folder, which is too deep for the path of a socket.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks three clouds' metadata services, even with usage stats off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        caches = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        folders = {"HOME": home, "USERPROFILE": home, "XDG_CACHE_HOME": caches}
        source = "\n".join(map(textwrap.dedent, (_START, *sources, "ray.shutdown()")))
        return script(source, **_CLOSED, **_PATIENT, **folders)

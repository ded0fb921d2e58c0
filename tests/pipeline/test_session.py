"""What a connection to Ray leaves behind in its process."""

import subprocess
import sys

NOTICE_AFTER_RAY = """
import signal
from rlhf_core.cluster.session import connect
from rlhf_core.config.cluster import Cluster

signal.signal(signal.SIGTERM, lambda *_: print("heard"))
with connect(Cluster(), 0):
    signal.raise_signal(signal.SIGTERM)
signal.raise_signal(signal.SIGTERM)
"""


def test_sigterm_is_heard_while_ray_runs_and_after_it_has_ended():
    ended = subprocess.run([sys.executable, "-c", NOTICE_AFTER_RAY], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.count("heard")) == (0, 2)

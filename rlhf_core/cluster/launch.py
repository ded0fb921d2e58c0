"""Helper commands for starting a Ray cluster, where a shell is not enough. The Slurm and KubeRay recipes call them.

python -m rlhf_core.cluster.launch shielded ray start --block --address head:6379
python -m rlhf_core.cluster.launch joined head:6379 4
python -m rlhf_core.cluster.launch notify PID
"""

import argparse
import os
import sys
from contextlib import suppress

import psutil

from ..errors import InputError
from ..planner.measure.hardware import visible_gpus
from ..runtime import signals
from ..runtime.process_setup import heap_variables, prepare_environment
from ..runtime.processes import descendants


def run_shielded(command: list[str]) -> None:
    """Replace this process with a command that has SIGTERM and SIGHUP blocked, so that Ray lives through a save.

    `env --block-signal` does the same, but needs coreutils 8.31.
    """
    if not visible_gpus():
        os.environ.update(heap_variables())
    with signals.shielding_children():
        os.execvp(command[0], command)


def have_joined(address: str, nodes: int) -> bool:
    """Print how many nodes the cluster has, and return whether it has at least `nodes`."""
    # The other steps do without Ray, whose import is slow.
    from ..config.cluster import Cluster
    from .nodes import living_nodes
    from .session import connect

    prepare_environment()
    try:
        with connect(Cluster(ray_address=address), local_gpus=0):
            joined = len(living_nodes())
    except InputError as error:
        print(f"Waiting for Ray. {error}")
        return False
    print(f"{joined} of {nodes} nodes have joined Ray.")
    return joined >= nodes


def notify(pid: int) -> None:
    """Send SIGTERM to the processes under a shielded Ray node. Only our workers hear it, and they ask for a save."""
    for process in descendants(pid):
        with suppress(psutil.NoSuchProcess):
            process.terminate()


def main() -> None:
    """Run the step that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    steps = parser.add_subparsers(dest="step", required=True)

    shielded = steps.add_parser("shielded", help="run a command with SIGTERM and SIGHUP blocked")
    shielded.add_argument("program")
    shielded.add_argument("arguments", nargs=argparse.REMAINDER)

    joined = steps.add_parser("joined", help="exit with 0 if the cluster has this many nodes")
    joined.add_argument("address")
    joined.add_argument("nodes", type=int)

    notice = steps.add_parser("notify", help="tell the workers under this `ray start` that their node will end")
    notice.add_argument("pid", type=int)

    options = parser.parse_args()
    if options.step == "shielded":
        run_shielded([options.program, *options.arguments])
    elif options.step == "notify":
        notify(options.pid)
    elif not have_joined(options.address, options.nodes):
        sys.exit(1)


if __name__ == "__main__":
    main()

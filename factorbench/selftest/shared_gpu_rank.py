"""Stands in for torch's interpreter, and runs a real rank on a GPU that it shares with the other ranks.

NCCL refuses two ranks on one GPU of one host. With its own `NCCL_HOSTID`, each rank counts as another host.
"""

import json
import os
import sys

from factorbench import protocol
from factorbench.worker import rank, system

if __name__ == "__main__":
    parent, _, argument = sys.argv[-3:]
    system.die_with(int(parent))
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].partition(",")[0]
    os.environ["NCCL_HOSTID"] = f"rank-{json.loads(argument)['rank']}"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    protocol.Job.local_devices = 1  # type: ignore[method-assign, assignment]
    rank.main(argument)

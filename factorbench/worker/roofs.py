"""The job that measures a device's roofs before a profiled run."""

import json
import os

from factorbench.protocol import PROBE_MARK
from factorbench.worker import system


def main(request_json: str) -> None:
    platform, precisions, cores = json.loads(request_json)
    system.pin(cores)
    from factorbench.worker import torch_backend

    print("\n" + PROBE_MARK + json.dumps(torch_backend.measure_roofs(platform, precisions)), flush=True)
    os._exit(0)

"""One launch of `doctor --probe`."""

import json
import os

from factorbench.protocol import PROBE_MARK


def main(request_json: str) -> None:
    from factorbench.worker.torch_backend import parts

    print("\n" + PROBE_MARK + json.dumps(parts.measure(json.loads(request_json))), flush=True)
    os._exit(0)

"""Runs one launch of `doctor --probe`."""

import json

from factorbench import protocol


def main(request_json: str) -> None:
    from factorbench.worker.torch_backend import host_probes

    protocol.answer(host_probes.measure(json.loads(request_json)))

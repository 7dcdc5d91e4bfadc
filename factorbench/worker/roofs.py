"""Measures a device's peak compute and memory rates, which are the roofs of a roofline, before a profiled run."""

import json

from factorbench import protocol
from factorbench.worker import system


def main(request_json: str) -> None:
    platform, precisions, cores = json.loads(request_json)
    system.pin(cores)
    from factorbench.worker import torch_backend

    protocol.answer(torch_backend.measure_roofs(platform, precisions))

"""Checks before the first block that a framework can compute on the devices, and reports its versions."""

import json
import platform

import numpy as np

from factorbench import protocol
from factorbench.worker import building


def main(request_json: str) -> None:
    framework, device_type = json.loads(request_json)
    versions, devices = building.import_backend(framework).probe(device_type)
    versions = {"python": platform.python_version(), "numpy": np.__version__, **versions}
    protocol.answer({"versions": versions, "gpus": devices})

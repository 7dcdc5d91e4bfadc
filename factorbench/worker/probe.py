"""The quick check before the first block: can this framework compute on the devices, and which version is it?"""

import json
import platform
from importlib import import_module

import numpy as np

from factorbench.worker import system


def main(request_json: str) -> None:
    framework, on = json.loads(request_json)
    versions, devices = import_module(f"factorbench.worker.{framework}_backend").probe(on)
    versions = {"python": platform.python_version(), "numpy": np.__version__, **versions}
    system.answer({"versions": versions, "gpus": devices})

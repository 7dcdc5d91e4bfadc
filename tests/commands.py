"""Designs whose workload is a command, and a way to find that command's processes."""

import json
import sys

import psutil

CPU = "platform: cpu\nblocks: 2\ncontrols: off\n"


def python(code, *arguments, **more):
    """Return a design's `workloads` line, with one command that runs this Python code."""
    workload = {"name": "mine", "command": [sys.executable, "-S", "-c", code, *arguments], **more}
    return f"workloads: {json.dumps([workload])}\n"


def with_argument(argument):
    """Return the live processes that have this argument on their command line."""
    return [process for process in psutil.process_iter(["cmdline"]) if argument in (process.info["cmdline"] or ())]

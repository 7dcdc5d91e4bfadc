"""The things that are trained: a framework-free `SPEC` in each folder, beside one file for each framework."""

from importlib import import_module
from types import ModuleType

from factorbench.workloads.contract import Spec

NAMES = ("resnet50", "transformer", "ncf", "allreduce")
FRAMEWORKS = ("torch", "tensorflow")


def spec(name: str) -> Spec:
    found: Spec = import_module(f"{__name__}.{name}").SPEC
    return found


def implementation(name: str, framework: str) -> ModuleType:
    """The module whose `build(setting)` makes the workload. Importing it imports the framework."""
    return import_module(f"{__name__}.{name}.in_{framework}")


def label(name: str, framework: str) -> str:
    """A workload as a design names it."""
    return name if framework == "torch" else f"{name}:{framework}"

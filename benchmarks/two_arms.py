"""Launch one arm as a script, for the tools that time scripts. It runs the code that factorbench's ranks run.

    python -m benchmarks.two_arms shm|socket STEPS                  a whole process, for hyperfine
    python -m benchmarks.two_arms pyperf [pyperf's options]         both arms, timed from inside

Like factorbench, it imports once and forks its second rank. The caller gives it a rank's variables.
"""

import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache

WORKLOAD, LEVELS = "ncf", ("shm", "socket")
DESIGN = f"workloads: {WORKLOAD}\nfactors: {{interconnect: [{', '.join(LEVELS)}]}}\nthreads: 1\ncontrols: off\n"
WARM_UP_STEPS = 4


@cache
def _launch(level: str) -> Callable[[int], float]:
    """Start both ranks, and return a function that takes steps on them and returns the seconds that they took."""
    import gc

    import torch._dynamo  # noqa: F401

    from factorbench import workloads
    from factorbench.hardware import cores
    from factorbench.protocol import Job, Turn
    from factorbench.worker import loop, system, torch_backend
    from factorbench.worker.background import Background

    scratch, parent = tempfile.mkdtemp(), os.getpid()
    # Rank 0 tells rank 1 through this pipe how many steps to take.
    read_end, write_end = os.pipe()
    if rank := int(os.fork() == 0):
        system.die_with(parent)
    system.pin(cores.at_least(2, cores.allowed())[rank])
    batch = workloads.spec(WORKLOAD).batch["small"]
    levels = {"size": "small", "precision": "fp32", "compiler": "none", "interconnect": level}
    job = Job(WORKLOAD, "torch", "cpu", batch, 2, seed=1, levels=levels, rank=rank, scratch=scratch)
    stepper = torch_backend.start(job)
    clock = loop.Clock(stepper, Background())
    gc.freeze()
    while rank:
        stepper.run(clock.take(Turn(int.from_bytes(os.read(read_end, 4)))))

    def take(steps: int) -> float:
        os.write(write_end, steps.to_bytes(4))
        return stepper.run(clock.take(Turn(steps))).seconds

    take(WARM_UP_STEPS)
    return take


def main() -> None:
    if sys.argv[1] in LEVELS:
        _launch(sys.argv[1])(int(sys.argv[2]))
    else:
        import pyperf

        runner = pyperf.Runner(program_args=("-m", "benchmarks.two_arms", "pyperf"))
        runner.parse_args(sys.argv[2:])
        for level in LEVELS:
            runner.bench_time_func(level, lambda steps, level=level: _launch(level)(steps))
    sys.stdout.flush()
    # A rank also exits this way, which skips the framework's slow exit handlers.
    os._exit(0)


if __name__ == "__main__":
    main()

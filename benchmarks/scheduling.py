"""How long `schedule` takes to prove 7 jobs on 8 devices: `python -m benchmarks.scheduling`."""

import random
import statistics
import time

import pandas as pd

from factorbench import analysis


def main() -> None:
    draws, seconds, proven = random.Random(0), [], 0
    for _ in range(30):
        jobs = [(job, draws.uniform(1e3, 1e4), draws.choice([0, 0.02, 0.05, 0.3])) for job in range(7)]
        rows = [(job, n, alone * (serial + (1 - serial) / n)) for job, alone, serial in jobs for n in range(1, 9)]
        begun = time.perf_counter()
        found = analysis.schedule(pd.DataFrame(rows, columns=["job", "devices", "seconds"]), 8)
        seconds.append(time.perf_counter() - begun)
        proven += bool(found["summary"].optimal[0])
    print(f"{proven} of 30 proven; median {statistics.median(seconds):.2f} s, worst {max(seconds):.2f} s")


if __name__ == "__main__":
    main()

"""`factorbench read`: its memory on a 1 GB log, and its speed beside mlperf-logging's summarizer.

`python -m benchmarks.reading SUBMITTER_FOLDER RULESET`, such as `training_results_v2.0/Dell 2.0.0`.
"""

import gzip
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def _run(*arguments: str | Path) -> tuple[float, float]:
    """Seconds, start-up included, and peak resident megabytes."""
    begun = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{arguments[0]} exited with {process.returncode}")
    return time.perf_counter() - begun, usage.ru_maxrss / 1024


def main() -> None:
    source, ruleset = Path(sys.argv[1]), sys.argv[2]
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder, source.name)
        for path in (each for each in source.rglob("*") if each.is_file()):
            target = tree / str(path.relative_to(source)).removesuffix(".gz")
            target.parent.mkdir(parents=True, exist_ok=True)
            with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as packed, target.open("wb") as plain:
                shutil.copyfileobj(packed, plain)
        logs = list(tree.rglob("result_*.txt"))
        ours = [_run("factorbench", "read", tree, "--json")[0] for _ in range(5)]
        theirs = _run("mlperf_logging.result_summarizer", tree, "training", ruleset)[0]
        print(f"{len(logs)} logs, {sum(log.stat().st_size for log in logs) / 1e6:.0f} MB")
        print(f"factorbench {min(ours):.2f} to {max(ours):.2f} s (5 runs); the summarizer {theirs:.1f} s (1 run)")

        line = "0: node:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM\n" + "0: step 1 loss 0.5 ...\n" * 9
        with Path(folder, "large.log").open("w") as large:
            large.write(logs[0].read_text(errors="replace"))
            while large.tell() < 1e9:
                large.write(line * 10_000)
        seconds, megabytes = _run("factorbench", "read", Path(folder, "large.log"), "--json")
        print(f"A 1 GB log: {seconds:.0f} s, {megabytes:.0f} MB")


if __name__ == "__main__":
    main()

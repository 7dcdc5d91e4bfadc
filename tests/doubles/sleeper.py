"""A program whose steps take a known time: `sleeper.py SECONDS plain|steps|queued [EPOCHS]`."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import factorbench

seconds, mode, epochs = float(sys.argv[1]), sys.argv[2], int([*sys.argv, 1][3])
device = ThreadPoolExecutor(1)
for _ in range(epochs):
    batches = (
        range(5) if mode == "plain" else factorbench.steps(range(5), sync=lambda: device.submit(int).result(), units=3)
    )
    for _ in batches:
        queued = device.submit(time.sleep, seconds)
        if mode != "queued":
            queued.result()
    device.submit(int).result()
    time.sleep(0.05 * (mode != "plain"))  # As validation would.

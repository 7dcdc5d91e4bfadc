"""Gives each Python process of a slow test the garbage collector's settings of factorbench's own command line.

With the default ones, scanning torch's long-lived objects takes over a third of a short script's time.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)

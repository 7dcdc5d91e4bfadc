"""`factorbench selftest`, which tries every path that a host can run. The tests marked `gpu` are these same checks."""

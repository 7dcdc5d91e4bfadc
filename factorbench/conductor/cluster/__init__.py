"""Runs beyond one machine: an agent on each node, the channel to it, and Slurm."""

"""Searches over several workloads: for their clusters, and for their shortest schedule."""

"""Computes what has not been run from what has: steps on other links and devices, and schedules."""

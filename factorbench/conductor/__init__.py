"""Starts arms, hands out turns, watches and records. It imports no framework and opens no CUDA context."""

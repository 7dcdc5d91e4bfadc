"""Devices, their topology, and the host around them. Nothing here opens a CUDA context."""

"""Generates Inductor's CUDA output on a machine with no GPU, and runs it there. Start at `simulator.py`."""

"""NVIDIA GPUs: finding them, and giving each task its own."""

"""Adaptation of the image encoder's normalization layers, and CUDA graph capture of a step."""

"""CLIP: weight resolution and loading, and optimized encoders."""

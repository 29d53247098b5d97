"""Runs the workers under Ray Tune. This is the only package of the project that imports Ray."""

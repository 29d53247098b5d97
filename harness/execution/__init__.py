"""Executes runs on workers and stores their results. This package does not import Ray, and workers get no labels."""

"""`python -m harness.doctor`: installation and device diagnostics for a new machine."""

"""Figures, created without pyplot so that they use no global state or display."""

"""Code that the commands share, and the resume state of `harness.predict`."""

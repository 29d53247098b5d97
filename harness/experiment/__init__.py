"""Search spaces, and the grids and searches that they define. This package does not import Ray."""

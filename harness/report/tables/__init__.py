"""Table contents and output formats."""

"""The model families, one to a file."""

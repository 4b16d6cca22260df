"""Converts cases back to rows of the case schema, and writes them to a file."""

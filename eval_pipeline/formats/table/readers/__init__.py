"""Reads each file format as rows of text, and maps the headers to fields."""

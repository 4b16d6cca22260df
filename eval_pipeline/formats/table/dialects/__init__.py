"""Translates other tools' case files into the fields of a table of cases."""

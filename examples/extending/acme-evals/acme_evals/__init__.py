"""A metric and a driver that eval-pipeline finds by entry point."""

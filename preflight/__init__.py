"""Checks a GPU cluster before a job starts, and names the node, link or setting at fault."""

__version__ = "0.1.0"

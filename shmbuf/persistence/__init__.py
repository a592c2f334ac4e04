"""Saving an arena to a file while it is in use, and filling a new arena from that file."""

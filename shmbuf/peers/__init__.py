"""This process as a peer of an arena, and what it can tell of the others."""

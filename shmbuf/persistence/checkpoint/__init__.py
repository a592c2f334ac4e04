"""Checkpoints: what they hold besides the rows, how one is made, and going on from one."""

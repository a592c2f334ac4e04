"""Helpers that know nothing of buffers: arguments, deadlines, sizes, text, files and forks."""

"""Copying the steps that led to a bad value out of a buffer, for the dump."""

"""Reads the memory limits, checks specs against them, and says what to do when they do not fit."""

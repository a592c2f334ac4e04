"""Reads the memory limits, holds specs against them, and says what to do when they do not fit."""

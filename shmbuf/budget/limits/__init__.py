"""The sources of limits. `machine` asks them all."""

"""The parts of `shmbuf.integrations.sb3`."""

"""The parts of `shmbuf.integrations.torchrl`."""

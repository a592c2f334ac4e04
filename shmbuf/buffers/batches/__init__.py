"""The double buffer."""

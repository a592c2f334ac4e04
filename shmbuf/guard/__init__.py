"""The guard: the process that scans what was written, and the dump of what it finds first."""

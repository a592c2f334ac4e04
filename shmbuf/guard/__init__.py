"""The guard: the process that scans, the dump of its first finding, and reading that dump."""

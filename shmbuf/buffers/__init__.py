"""The four buffers. Each has an end, which is one process's state, and handles onto that."""

"""The kinds of buffer. Each has a state, one for each process, and handles that users call."""

"""A replay buffer in a snapshot: saving its rows, and appending them to a buffer of any spec."""

"""The `Arena`: allocating it, attaching to it, its statistics, and its owner's threads."""

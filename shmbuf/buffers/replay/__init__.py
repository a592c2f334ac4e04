"""The replay buffer. `storage` alone knows where its rows lie."""

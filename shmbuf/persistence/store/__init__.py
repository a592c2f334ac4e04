"""A store's files: owning them, keeping them up to date, and recovering them after a crash."""

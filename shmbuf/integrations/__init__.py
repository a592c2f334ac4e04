"""Adapters for other libraries. Each module imports its library, and is an extra of that name."""

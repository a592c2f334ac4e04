"""The exchange: requests and replies between clients and one server."""

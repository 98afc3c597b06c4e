"""Aggregators that need only the sum of the clients' statistics."""

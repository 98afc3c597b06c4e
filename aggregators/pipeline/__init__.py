"""The one round that every aggregator runs."""

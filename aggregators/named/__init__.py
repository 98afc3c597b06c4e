"""The aggregators that the registry offers, each a subclass of the one pipeline."""

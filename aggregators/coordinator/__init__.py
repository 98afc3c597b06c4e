"""What the SDK sees of the aggregators."""

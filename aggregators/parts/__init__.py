"""The interchangeable parts of a dense round: weighting, rule and server optimizer."""

"""Federations on one machine, through the runner of the real SDK."""

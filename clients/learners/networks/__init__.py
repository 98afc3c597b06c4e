"""Neural networks: ours, and a team's own."""

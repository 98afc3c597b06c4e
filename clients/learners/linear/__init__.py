"""Linear models: averaged, exact, and a team's own."""

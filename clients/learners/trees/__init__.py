"""Forests and boosting, and a team's own trees."""

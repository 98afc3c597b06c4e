"""Reading US-130 tables as clinics really save them, and encoding them the same everywhere."""

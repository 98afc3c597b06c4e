"""`us130 new-task`: a first task file, drafted from a sample of the table."""

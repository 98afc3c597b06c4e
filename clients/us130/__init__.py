"""The built-in task: readmission within 30 days, on US-130."""

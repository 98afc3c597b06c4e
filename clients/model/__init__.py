"""A trained model: its file, adapting it to a clinic, and explaining its risks."""

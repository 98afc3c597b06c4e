"""From a file's bytes to a table of text, however a clinic has saved it."""

"""The kinds of outcome. Each is one file, and all else asks its `Target`."""

"""One module a model family: how a clinic trains it, and how it predicts."""

"""From the figures of `evidence` to the answer: sentences, plots and the page."""

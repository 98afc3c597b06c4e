"""From predictions to the answer: figures, sentences, plots and the page."""

"""What is predicted and from what, and how a table becomes rows that a model can use."""

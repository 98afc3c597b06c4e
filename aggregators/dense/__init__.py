"""Aggregators of models that are a fixed set of tensors: weigh, combine by a rule, step an optimizer."""

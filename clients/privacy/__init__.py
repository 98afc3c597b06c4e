"""Masks, noise and the budget: what an auditor must read, in one place."""

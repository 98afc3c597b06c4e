"""The kinds of feature. Each knows how its column is read, and how linear models and trees see it."""

from typing import TypeAlias

from clients.tasks.category import MAX_LEVELS, Category
from clients.tasks.feature_parts import MAX_NAME, MISSING, OTHER
from clients.tasks.number import Number
from clients.tasks.rate import Rate

__all__ = ["MAX_LEVELS", "MAX_NAME", "MISSING", "OTHER", "Category", "Feature", "Number", "Rate", "columns_of"]

Feature: TypeAlias = Number | Category | Rate


def columns_of(feature: Feature) -> tuple[str, ...]:
    """The columns that a feature is read from."""
    return feature.columns if isinstance(feature, Rate) else (feature.column,)

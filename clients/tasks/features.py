"""The two kinds of feature. Each knows how its column is read, and how linear models and trees see it."""

from typing import TypeAlias

from clients.tasks.category import MAX_LEVELS, Category
from clients.tasks.feature_parts import MAX_NAME, MISSING, OTHER
from clients.tasks.number import Number

__all__ = ["MAX_LEVELS", "MAX_NAME", "MISSING", "OTHER", "Category", "Feature", "Number"]

Feature: TypeAlias = Number | Category

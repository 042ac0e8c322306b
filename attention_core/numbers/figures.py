"""Errors as text."""

from decimal import Decimal


def short(figure: Decimal | float) -> str:
    """Three digits of a figure that may be too small for a double."""
    figure = Decimal(figure)
    if not figure.is_finite():
        return "inf"
    return f"{figure:.2e}" if figure else "0"

"""Compiled copies of the cautious step, and of a solver's geometry. They are imported late."""

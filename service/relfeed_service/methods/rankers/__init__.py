"""Rankers score every item from the current labels."""

"""Selectors choose which candidates to ask about."""

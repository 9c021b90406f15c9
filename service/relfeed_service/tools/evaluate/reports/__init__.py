"""Aggregates measurements into summaries, and renders those as text and plots."""

"""The use cases: each validates, appends to a log, fits the model and returns plain values."""

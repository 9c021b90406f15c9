"""Programs built on the public SDK."""

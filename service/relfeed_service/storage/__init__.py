"""The stores, the stored format and the caches."""

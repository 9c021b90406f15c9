"""A load generator: simulated users, and the statistics of their calls."""

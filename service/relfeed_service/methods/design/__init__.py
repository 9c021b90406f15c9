"""The convex I-optimal design: its objective, two solvers, and rounding to a batch."""

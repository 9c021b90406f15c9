"""The transports of the service, and what they share: authentication, admission and the servicer."""

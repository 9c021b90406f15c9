"""Runs one trial with one method: on the server through the SDK or, for a peer, in this process."""

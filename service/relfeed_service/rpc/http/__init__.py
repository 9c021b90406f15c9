"""The HTTP/JSON transport. It converts JSON to the messages of the proto, and calls the same servicer."""

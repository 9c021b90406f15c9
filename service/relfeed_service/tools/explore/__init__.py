"""A local web page for searching images by relevance feedback, built on the public SDK."""

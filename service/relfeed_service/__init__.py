"""The relfeed server, its methods and its command-line tools."""

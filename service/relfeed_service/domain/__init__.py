"""Sessions, collections and their rules, in memory: no I/O."""

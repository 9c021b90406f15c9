"""The global model: a stack of linear components that covers every item and every label.

Its cost is linear in the number of labels, and one scan evaluates it on all items.
"""

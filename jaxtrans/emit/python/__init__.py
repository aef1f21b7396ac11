"""A printer of array code in Python, which the python and numpy targets share."""

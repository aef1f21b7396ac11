"""One rule for each primitive. `rule.py` has their form, and `primitives.py` the table."""

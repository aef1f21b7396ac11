"""The rules that `ops.py` gives each op: its types, its axes and its cost."""

"""The simplifying builder, its rules, and the clean-ups that never change a result."""

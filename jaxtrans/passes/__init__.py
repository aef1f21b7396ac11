"""Optional transformations from IR to IR."""

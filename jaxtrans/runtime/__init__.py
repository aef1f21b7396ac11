"""What a `Program` does with its source: calling it, saving it, and embedding it in JAX."""

"""What a saved folder adds to the source: CMake, a Python module and an example."""

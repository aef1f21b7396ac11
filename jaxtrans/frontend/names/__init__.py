"""What is read from the user's source: the names of programs and values, and where each op comes from."""

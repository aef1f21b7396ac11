"""Runs the IR with more digits, or with disturbed ones, to learn what rounding does to its results."""

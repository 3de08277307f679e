"""The steps from an input row to its answer."""

"""Commits finished partitions to ``output_table``."""

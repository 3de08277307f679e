"""The tables that finished partitions are committed to."""

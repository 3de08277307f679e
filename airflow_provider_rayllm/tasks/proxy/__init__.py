"""The arithmetic of ``proxy``: its samples, its classifier, and which rows that may answer."""

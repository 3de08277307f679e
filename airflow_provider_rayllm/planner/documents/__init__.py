"""Turns a folder of documents into stored bundles of rows, which are then planned as any files are."""

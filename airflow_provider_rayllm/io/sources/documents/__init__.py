"""Folders of documents, pages and other files, whose rows are parsed once and kept in bundles."""

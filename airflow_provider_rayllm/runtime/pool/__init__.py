"""Reserves, starts, watches and replaces engines."""

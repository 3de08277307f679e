"""The ``rayllm`` command."""

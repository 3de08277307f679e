"""Images that rows hold or name."""

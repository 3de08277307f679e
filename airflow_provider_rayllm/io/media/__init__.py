"""Images and recordings that rows hold or name."""

"""Plans and reads the pieces that ``chunk`` cuts from texts."""

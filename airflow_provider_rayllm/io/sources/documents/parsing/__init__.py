"""From the bytes of one document to its pages. All but `pool` runs in a child process."""

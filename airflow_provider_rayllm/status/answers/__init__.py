"""An output's rows, read back a few at a time: to find some, to count them, and to compare two runs."""

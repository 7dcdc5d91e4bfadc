"""The run folder: plain text, written a whole group at a time."""

"""A data release for referees, and its check."""

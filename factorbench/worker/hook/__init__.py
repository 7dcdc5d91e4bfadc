"""What runs at the start of each Python process of a user's command."""

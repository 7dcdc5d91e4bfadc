"""Real data sets, read as their users download them, and the metrics on their held-out parts. No framework here."""

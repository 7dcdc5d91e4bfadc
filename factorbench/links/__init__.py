"""Links between devices: the time that an all-reduce takes on each, and its cost to a step. Ranks import this."""

"""The design file, the factors, and the plan that follows from them on one host."""

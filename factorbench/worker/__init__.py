"""What runs inside a rank. Nothing here imports pandas, pydantic or matplotlib."""

"""One self-contained `report.html`, with its figures and tables beside it."""

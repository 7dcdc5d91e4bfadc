"""Other tools' files, one module for each format."""

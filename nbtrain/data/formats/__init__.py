"""One reader to a file format."""

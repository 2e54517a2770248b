"""Reading what users bring, and the built-in samples."""

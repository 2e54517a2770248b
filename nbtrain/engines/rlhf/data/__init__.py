"""Reading and splitting this engine's data."""

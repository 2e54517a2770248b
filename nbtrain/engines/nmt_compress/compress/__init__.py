"""The ways to make a translator's weights smaller, and the file that holds the result."""

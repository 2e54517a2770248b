"""The torch side of each task."""

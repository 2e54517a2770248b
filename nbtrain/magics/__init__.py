"""From a magic line to the API."""

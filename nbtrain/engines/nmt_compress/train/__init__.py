"""The stages that train, and their objectives."""

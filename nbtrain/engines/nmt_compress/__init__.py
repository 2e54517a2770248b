"""Train or load a translator, shrink it in several ways, and measure each as reloaded from disk."""

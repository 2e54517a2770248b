"""Write an export, check it in its own runtime, and describe it."""

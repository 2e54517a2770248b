"""What all engines train with. No engine is named here."""

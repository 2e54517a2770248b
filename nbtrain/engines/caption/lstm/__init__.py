"""A captioner with one of nbtrain's own decoders."""

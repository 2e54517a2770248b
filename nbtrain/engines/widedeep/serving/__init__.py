"""One SavedModel from raw columns to a probability, built of standard TensorFlow operations alone."""

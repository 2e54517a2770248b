"""The whole model as one TensorFlow graph, which reads cells of text."""

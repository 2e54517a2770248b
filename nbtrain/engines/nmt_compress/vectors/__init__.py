"""--embeddings: compressing a matrix of word vectors by itself."""

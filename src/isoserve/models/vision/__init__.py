"""Vision towers, which turn an image's pixels into the embeddings of its tokens."""

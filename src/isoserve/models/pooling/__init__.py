"""Models that return vectors or scores in place of tokens: embedders, rerankers and classifiers."""

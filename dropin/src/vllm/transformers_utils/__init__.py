"""The old home of tokenizers."""

"""Reads GGUF, llama.cpp's format, in which one file holds a model's config, tokenizer and weights.

`location` finds the files and `header` parses them. `config` and `names` undo what llama.cpp's converter did
to the config and to the tensors, and `reader` puts those behind the `Reader` interface.
"""

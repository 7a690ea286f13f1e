"""Reads GGUF, llama.cpp's format, in which one file holds a model's config, tokenizer and weights.

`location` finds the files, and `header` parses them. `hyperparameters` and `vocabulary` check the metadata.
`config` undoes what llama.cpp's converter did to the config, and `names` and `tensors` undo what it did to
the weights. `reader` puts all that behind the `Reader` interface.
"""

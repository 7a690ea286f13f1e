"""Replaces the weights of a running engine, with the result of a fresh start on a checkpoint that has them.

`inputs` reads the caller's tensors, `store` keeps them in place of the checkpoint's own, and `repacking`
loads the model again from both without packing the matrices that haven't changed.
"""

"""The Triton kernels. No bit of a row may depend on its batch, so they keep to these rules:

- Floats are added by `tl.dot`, in one chain along the inputs, or by `maths.total`. The order of `tl.sum`
  follows the compiler's layout, so only attention uses it on floats, in tiles of one shape.
- The compiler fuses no multiply with an add: every launch turns that off.
- An argument that follows the batch is never specialized on.
- No program reads what another program of its launch writes.
- An index that is multiplied by a stride has 64 bits.
"""

"""The KV cache. The scheduler uses `manager.py` and `disk_cache.py`, and nothing below them.

A page is the unit of memory: 16 tokens of a fixed number of layers. A block is the unit of sharing: the same
16 tokens in all layers of one group, which takes one page for each of the group's page tables. In a model
whose layers are all alike, a block is one page. Recurrent layers have states in place of pages: see
`states.py`.
"""

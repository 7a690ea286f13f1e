"""The prefix cache's index: a tree with a node for each full block of token ids."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Root:
    """What two sequences must agree on before they may share any block."""

    salt: str | None
    # A digest of the LoRA adapter's content, never its name.
    adapter: str | None = None


Key = tuple["Node | Root", bytes]
"""A node's parent and its token ids. Both are compared for equality, and a node equals only itself."""


@dataclass(eq=False, slots=True)
class Block:
    """The pages that hold 16 tokens for one group of layers, one for each of the group's page tables."""

    pages: tuple[int, ...]
    group: int
    # How many sequences hold it.
    ref_count: int = 1
    # Set once the block is published. From then on any sequence may read it, and none may write it.
    node: "Node | None" = None


@dataclass(eq=False, slots=True)
class Node:
    """One prefix, a whole number of blocks long, with the cached blocks of its last 16 tokens."""

    key: Key
    # By group. A group's block may be evicted while the others stay. With recurrent layers, the last
    # entry is the snapshot of their state after this prefix, which few nodes have.
    blocks: list[Block | None]
    num_children: int = 0
    # The number of alternatives that a request asked for, and its encoded logprobs for these tokens.
    prompt_logprobs: tuple[int, bytes] | None = None


class PrefixTree:
    """Finds cached blocks by their real token ids, so a hash collision can never share the wrong block.

    The cache manager adds nodes, and the page pool removes blocks as it evicts them. A node stays for as long
    as it has a block or a child, because a sliding-window layer can use blocks whose ancestors are evicted.
    """

    def __init__(self, num_groups: int) -> None:
        self._num_groups = num_groups
        self.nodes: dict[Key, Node] = {}

    def find(self, key: Key) -> Node | None:
        return self.nodes.get(key)

    def find_or_add(self, key: Key) -> Node:
        """Return the node with this key. The caller must give a block to a new node."""
        node = self.nodes.get(key)
        if node is None:
            node = self.nodes[key] = Node(key, [None] * self._num_groups)
            if isinstance(parent := key[0], Node):
                parent.num_children += 1
        return node

    def remove(self, block: Block) -> None:
        """Take a published block out of the tree, along with the nodes that then lead to no block."""
        node, block.node = block.node, None
        assert node is not None
        node.blocks[block.group] = None
        while not node.num_children and not any(node.blocks):
            del self.nodes[node.key]
            parent = node.key[0]
            if isinstance(parent, Root):
                return
            parent.num_children -= 1
            node = parent

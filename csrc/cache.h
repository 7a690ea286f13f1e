// The paged KV cache. For one layer and head, a page holds its keys and then its values.
//
// Keys are transposed, with the page's 16 tokens along the lanes, so a score is a chain in one lane.
// In bfloat16 each lane holds a pair of dimensions. Values go token by token, padded to whole groups.
// In bfloat16 each lane pairs a dimension with the one a vector further on.
#pragma once

#include "batch.h"
#include "device.h"

namespace isoserve {

// The pages of one layer and head.
struct HeadPages {
  // Pages are grouped in slabs, so memory is committed a few pages at a time while one head's pages
  // still lie together.
  static constexpr int kSlab = 32;
  char* base;
  size_t slab_bytes, page_bytes, key_bytes;

  char* keys(uint32_t page) const { return base + page / kSlab * slab_bytes + page % kSlab * page_bytes; }
  char* values(uint32_t page) const { return keys(page) + key_bytes; }
};

struct Cache {
  Cache(int layers, int heads, int head_size, Dtype dtype, int pages)
      : layers(layers),
        heads(heads),
        head_size(head_size),
        pages(pages),
        dtype(dtype),
        memory(round_up(pages, HeadPages::kSlab) * page_bytes(head_size, dtype) * layers * heads) {}

  int layers, heads, head_size, pages;
  Dtype dtype;
  Mapping memory;

  static size_t page_bytes(int head_size, Dtype dtype) {
    return round_up(size_t(kPageTokens) * (head_size + round_up(head_size, kGroup)) * size_of(dtype), kLineBytes);
  }

  HeadPages head(int layer, int head) const {
    size_t page = page_bytes(head_size, dtype), run = page * HeadPages::kSlab;
    return {memory.data() + (layer * heads + head) * run, layers * heads * run, page,
            size_t(kPageTokens) * head_size * size_of(dtype)};
  }

  // Sets every byte of a page. Tests use it to show that nothing reads what wasn't written.
  void fill(int page, uint8_t byte) {
    for (int i = 0; i < layers * heads; ++i) memset(head(0, i).keys(page), byte, page_bytes(head_size, dtype));
  }
};

}  // namespace isoserve

// The paged KV cache. A page holds 16 tokens of `layers` layers: all of the model's, or a fixed number of them if
// the model has several page tables (see backends/cache_layout.py). For one layer and head, a page holds its keys and
// then its values.
//
// Keys are transposed, with the page's 16 tokens along the lanes, so a score is summed within one lane. A lane of
// bfloat16 keys holds two consecutive dimensions.
//
// Values are stored token by token, each padded to a multiple of kGroup. A lane of bfloat16 values holds one
// dimension and the dimension kLanes further on.
//
// In a latent cache (MLA), a value is the leading part of its key. Such a cache holds only the keys, token by
// token with their dimensions in order, and attention transposes a page as it scores it.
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
  size_t slab_bytes, page_stride, key_bytes;
  // Where the cache is divided among 2^shift ranks, a page's low bits say which rank holds it.
  int shift = 0;

  char* keys(uint32_t page) const {
    page >>= shift;
    return base + page / kSlab * slab_bytes + page % kSlab * page_stride;
  }
  char* values(uint32_t page) const { return keys(page) + key_bytes; }
};

// The shape of one page.
struct CacheShape {
  int layers, heads, head_size;
  Dtype dtype;
  // The size of a value in a latent cache, and otherwise 0.
  int latent;

  void check() const {
    require(layers > 0 && heads > 0 && heads <= std::numeric_limits<int>::max() / layers,
            "the cache's layers or heads are out of range");
    // Dimensions are rotated, and stored, in pairs.
    require(head_size > 0 && head_size <= kWidest / kStripes && head_size % 2 == 0,
            "the head size is odd or out of range");
    require(!latent || (latent > 0 && latent <= head_size && latent % 2 == 0 && heads == 1),
            "the latent doesn't fit a single head");
  }

  int value_size() const { return latent ? latent : head_size; }
  // The factor that corrects the values that a tile loads. See kFloat8Gain.
  float gain() const { return dtype == Dtype::kFloat8 ? kFloat8Gain : 1; }
  size_t key_bytes() const { return latent ? 0 : size_t(kPageTokens) * head_size * size_of(dtype); }
  // The size of a page's part for one layer and head.
  size_t page_bytes() const {
    return round_up(key_bytes() + size_t(kPageTokens) * round_up(head_size, kGroup) * size_of(dtype), kLineBytes);
  }
};

// One rank's KV cache. Python allocates it when it records a program, and `Attention` writes and reads it.
struct Cache : CacheShape {
  // Decode context parallelism divides the cache into `parts`. This rank holds the pages and the stripes whose
  // numbers equal `part` modulo `parts`.
  //
  // Layers whose pages differ in shape draw on one pool. Each page is then `page_stride` bytes in one piece, and
  // each shape after the first is a view of the first's memory. A stride of 0 is for a cache that has one shape.
  Cache(const CacheShape& shape, int pages, int part, int parts, size_t page_stride = 0)
      : CacheShape(shape),
        pages(pages),
        part(part),
        parts(parts),
        page_stride(page_stride),
        memory(std::make_shared<Mapping>(checked_bytes())) {}

  Cache view(const CacheShape& shape) const {
    Cache other = *this;
    static_cast<CacheShape&>(other) = shape;
    require(other.own_bytes() <= page_stride, "the shape doesn't fit the pages");
    return other;
  }

  int pages, part, parts;
  size_t page_stride;
  std::shared_ptr<Mapping> memory;

  bool holds(int page_or_stripe) const { return (page_or_stripe & (parts - 1)) == part; }

  HeadPages head(int layer, int head) const {
    size_t page = page_bytes(), run = page * HeadPages::kSlab, index = layer * heads + head;
    int shift = std::countr_zero(unsigned(parts));
    if (page_stride)
      return {memory->data() + index * page, HeadPages::kSlab * page_stride, page_stride, key_bytes(), shift};
    return {memory->data() + index * run, layers * heads * run, page, key_bytes(), shift};
  }

  // The size of this rank's part of a page, when it is copied.
  size_t copy_bytes(int page) const { return holds(page) ? std::max(page_stride, own_bytes()) : 0; }

  void copy_out(int page, char* to) const {
    for_each_piece(page, [&](char* piece, size_t bytes) { memcpy(to, piece, bytes), to += bytes; });
  }

  void copy_in(int page, const char* from) {
    for_each_piece(page, [&](char* piece, size_t bytes) { memcpy(piece, from, bytes), from += bytes; });
  }

  // Sets every byte of a page. Tests use it to show that nothing reads what wasn't written.
  void fill(int page, uint8_t byte) {
    for_each_piece(page, [&](char* piece, size_t bytes) { memset(piece, byte, bytes); });
  }

 private:
  size_t own_bytes() const { return page_bytes() * layers * heads; }

  template <class Visit>
  void for_each_piece(int page, Visit visit) const {
    for (int i = 0; holds(page) && i < (page_stride ? 1 : layers * heads); ++i)
      visit(head(0, i).keys(page), page_stride ? page_stride : page_bytes());
  }

  size_t checked_bytes() const {
    require(pages >= 0, "the count of pages is negative");
    require(parts > 0 && kStripes % parts == 0 && part >= 0 && part < parts, "the parts don't divide the stripes");
    require(!page_stride || (page_stride >= own_bytes() && page_stride % kLineBytes == 0),
            "the pages don't fit their stride");
    size_t slots = round_up(ceil_div(size_t(pages), parts), HeadPages::kSlab),
           bytes = std::max(page_stride, own_bytes());
    if (slots > std::numeric_limits<ptrdiff_t>::max() / bytes) throw std::bad_alloc();
    return slots * bytes;
  }
};

}  // namespace isoserve

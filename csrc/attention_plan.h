// Groups a step's queries into tiles that read each page once. A query is one head of one row, and the
// plan serves every KV head of the layers that share a page table.
#pragma once

#include "batch.h"

namespace isoserve {

// `Program` builds one in each step, and `Attention` follows it. The plan affects speed, and never a result.
struct AttentionPlan {
  struct Query {
    // The row's index in the batch and in the output, and the head among those of one KV head.
    int row, output, head;
    // The query attends to the positions [hidden, visible). Below `shared`, the positions that it and the previous
    // query both attend to lie in the same pages.
    int hidden, visible, shared;
  };

  // Some of a tile's queries, and positions that they all see in the same pages.
  struct Segment {
    int first, count, from, to;
    const int32_t* pages;
    // Whether a window starts here, so that no earlier segment has scored the page of `from`.
    bool opens;
  };

  // A query's segments come in the order of their positions.
  struct Tile {
    int first, count, first_segment, end_segment;
  };

  std::vector<Query> queries;
  std::vector<Segment> segments;
  std::vector<Tile> tiles;

  // Tiles get fewer queries if there would otherwise be fewer than `least_tiles`, so that one sequence can use many
  // cores. A window of 0 means full attention.
  void build(const Batch& batch, bool logits_rows_only, int heads_per_kv, int table, int window, bool sees_ahead,
             int least_tiles);

 private:
  int table_ = 0;

  void add_segments(const Batch& batch, int tile_first, int first, int end, int from);
  void add_visible(const Batch& batch, int tile_first, int first, int end, int from, int to);
};

}  // namespace isoserve

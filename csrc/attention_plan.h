// Groups a step's queries into tiles that read each page once. A query is one head of one row, and the
// plan serves every layer and KV head.
#pragma once

#include "batch.h"

namespace isoserve {

struct AttentionPlan {
  struct Query {
    // The row's index in the batch and in the output, and the head among those of one KV head.
    int row, output, head;
    // How many positions it sees, and how many of them lie in the same pages for the query before it.
    int visible, shared;
  };

  // Some of a tile's queries, and positions that they all see in the same pages.
  struct Segment {
    int first, count, from, to;
    const int32_t* pages;
  };

  // A query's segments come in the order of their positions.
  struct Tile {
    int first, count, first_segment, end_segment;
  };

  std::vector<Query> queries;
  std::vector<Segment> segments;
  std::vector<Tile> tiles;

  // Tiles are shortened if it takes that to have `least_tiles`, so that one stream can use many cores.
  void build(const Batch& batch, bool wanted_only, int heads_per_kv, int least_tiles);

 private:
  void add_segments(const Batch& batch, int tile_first, int first, int end, int from);
};

}  // namespace isoserve

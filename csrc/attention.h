// Paged causal attention.
#pragma once

#include "attention_plan.h"
#include "cache.h"
#include "heads.h"

namespace isoserve {

// One layer's attention, which `Program` records. It stores the keys and values of every row, unless it reads another
// layer's, and then attends for the rows of the plan.
struct Attention {
  const Cache* cache;
  // The layer's page table, and its index within each page of that table.
  int table, layer;
  Heads heads;
  // A float8 cache holds keys and values divided by the last two scales. In other caches those are 1.
  float scale, key_scale, value_scale;
  // If ranks divide the cache, this gets a piece for each head, which is the result of this rank's stripes alone.
  Tensor output;
  // Empty, or a sink for each head. Pieces get theirs when they are joined.
  std::vector<float> sinks = {};
  // For sparse attention: an `Indexer`'s output.
  Tensor mask = {};
  // Whether the rows of an image see the whole of it.
  bool sees_ahead = false;

  void store(Device& device, const Batch& batch) const;
  void run(Device& device, const Batch& batch, const AttentionPlan& plan) const;
};

// A piece holds the unnormalized values, then the largest score, then the sum of exponentials.
inline int piece_width(const CacheShape& cache) { return round_up(cache.value_size(), kGroup) + 2; }

// Merges the pieces of the ranks that divide a cache. `pieces` is [part][head].
struct JoinPieces {
  const Cache* cache;
  int window;
  float value_scale;
  Tensor pieces, output;
  std::vector<float> sinks;
  bool sees_ahead;

  void run(Device& device, const Batch& batch, bool logits_rows_only) const;
};

}  // namespace isoserve

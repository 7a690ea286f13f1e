// The kernels that depend on a cache's dtype. Attention and the sparse indexer look them up as they run.
#pragma once

#include "attention.h"
#include "attention_tiles.h"

namespace isoserve {

struct CacheKernels {
  // Writes one head of one row into its page. `buffer` has room for two padded heads.
  void (*store)(const Attention& op, int row, int head, char* keys, char* values, int token, float* buffer);
  // Copies a rotated and padded query into its tile, with its dimensions in the order in which a score sums them.
  void (*interleave)(float* head, int size, float* out);
  // Scores a latent cache. `keys` has room for two pages in float32.
  void (*score_latent)(const StripeRange&, int rows, const float* queries, float scale, float* scores, float* keys);
  // These two are indexed by the number of queries, less one.
  std::array<void (*)(const StripeRange&, const float* queries, float scale, float* scores), kTileRows> scorers;
  std::array<void (*)(const StripeRange&, const float* weights, float* out, int stride), kTileRows> weighers;
};

const CacheKernels& cache_kernels(Dtype dtype);

}  // namespace isoserve

// Merges a query's partial results, as in flash decoding but with splits that only the positions decide. Attention
// computes a softmax over each stripe (see batch.h) by itself, and the results are merged in a fixed tree. Ranks
// that divide the cache each merge a subtree.
#pragma once

#include "cache.h"

namespace isoserve {

// One query's largest score and sum of exponentials in each stripe. Its weighted values follow in memory, as
// [stripe][padded head].
struct alignas(kLineBytes) Partials {
  float maxima[kStripes], sums[kStripes];

  float* values() { return reinterpret_cast<float*>(this + 1); }
  static int floats(int size) { return sizeof(Partials) / 4 + kStripes * round_up(size, kGroup); }
};

// Merges stripes as ((0,4),(2,6)),((1,5),(3,7)), skipping those with no bit in `used`. Returns the stripe that
// then holds the result.
inline int merge(Partials& partials, unsigned used, int size) {
  int padded = round_up(size, kGroup), count = 0, holders[kStripes], pairs[2 * kStripes];
  float *maxima = partials.maxima, *values = partials.values();
  UNROLL for (int stripe = 0; stripe < kStripes; ++stripe)
    holders[stripe] = used >> stripe & 1 ? stripe : -1;
  // The factors depend only on the maxima, so one pass of exp gives them all.
  float factors[2 * kStripes] = {};
  UNROLL for (int half = kStripes / 2; half > 0; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) {
      int a = holders[i], b = holders[i + half];
      if (a < 0) holders[i] = b;
      if (a < 0 || b < 0) continue;
      float top = maxima[a] > maxima[b] ? maxima[a] : maxima[b];
      for (int stripe : {a, b}) pairs[count] = stripe, factors[count++] = maxima[stripe] - top;
      maxima[a] = top;
    }
  }
  for (int i = 0; i < count; i += kLanes) store(factors + i, exp(load<F>(factors + i)));
  for (int pair = 0; pair < count; pair += 2) {
    int a = pairs[pair], b = pairs[pair + 1];
    F left = splat(factors[pair]), right = splat(factors[pair + 1]);
    partials.sums[a] = fma(splat(partials.sums[b]), right, partials.sums[a] * left)[0];
    for (int i = 0; i < round_up(size, 2 * kLanes); i += kLanes)
      store(values + a * padded + i,
            fma(load<F>(values + b * padded + i), right, load<F>(values + a * padded + i) * left));
  }
  return holders[0];
}

// Returns a bit for each stripe that holds any of the positions [hidden, visible).
inline unsigned stripes_of(int hidden, int visible) {
  int first = hidden / kPageTokens, pages = std::min(kStripes, ceil_div(visible, kPageTokens) - first);
  unsigned run = ((1u << pages) - 1) << first % kStripes;
  return (run | run >> kStripes) & ((1u << kStripes) - 1);
}

// Finishes the softmax: divides the merged values by the sum of exponentials. A sink, if there is one, joins that
// sum as the score of a position whose value is zero.
inline void normalize(Partials& partials, int stripe, const CacheShape& cache, float value_scale, const float* sink,
                      float* out) {
  int size = cache.value_size(), whole = size / kLanes * kLanes;
  float *values = partials.values() + stripe * round_up(size, kGroup), sum = partials.sums[stripe];
  float scale = value_scale * cache.gain();
  if (sink) {
    float own = partials.maxima[stripe], top = *sink > own ? *sink : own;
    F factor = exp(splat(own - top));
    sum = fma(splat(sum), factor, exp(splat(*sink - top)))[0], scale *= factor[0];
  }
  for (int i = 0; i < whole; i += kLanes) store(out + i, load<F>(values + i) / sum * scale);
  for (int i = whole; i < size; ++i) out[i] = values[i] / sum * scale;
}

}  // namespace isoserve

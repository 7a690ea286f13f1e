#include "attention.h"

#include "attention_tiles.h"

namespace isoserve {
namespace {

// A task takes up to this many tiles through one stripe at a time, while its pages are still cached.
constexpr int kTaskTiles = 72 / kTileRows;

// Pairs dimension i with i + size / 2, and pads the result with zeros to whole groups.
void rotate(const float* __restrict x, const float* __restrict angles, int size, float* __restrict out) {
  int half = size / 2, i = 0;
  auto turn = [&]<class T>(T) INLINED {
    T a = load<T>(x + i), b = load<T>(x + half + i), cos = load<T>(angles + i), sin = load<T>(angles + half + i);
    store(out + i, a * cos - b * sin), store(out + half + i, b * cos + a * sin);
  };
  for (; i + kLanes <= half; i += kLanes) turn(F{});
  for (; i < half; ++i) turn(0.0f);
  std::fill(out + size, out + round_up(size, kGroup), 0.0f);
}

void round_all_to_bfloat16(float* x, int size) {
  for (int i = 0; i < size; i += kLanes) store(x + i, round_to_bfloat16(load<F>(x + i)));
}

uint32_t pair_of(const float* x) { return load<uint32_t>(x) >> 16 | load<uint32_t>(x + 1); }

template <Dtype dtype>
void store_token(float* key, const float* value, int size, char* keys, char* values, int token) {
  values += token * round_up(size, kGroup) * size_of(dtype);
  if constexpr (dtype == Dtype::kBfloat16) {
    round_all_to_bfloat16(key, size);
    for (int i = 0; i < size; i += 2) store(keys + (i / 2 * kPageTokens + token) * 4, pair_of(key + i));
    // The key's buffer is free now, and has the padding that whole vectors need.
    std::copy_n(value, size, key);
    for (int i = 0; i < size; i += 2 * kLanes)
      store(values + 2 * i,
            U(round_to_bfloat16(load<F>(key + i))) >> 16 | U(round_to_bfloat16(load<F>(key + i + kLanes))));
  } else if constexpr (dtype == Dtype::kFloat16) {
    for (int i = 0; i < size; ++i) {
      store(keys + (i * kPageTokens + token) * 2, float_to_half(key[i]));
      store(values + 2 * i, float_to_half(value[i]));
    }
  } else {
    for (int i = 0; i < size; ++i) store(keys + (i * kPageTokens + token) * 4, key[i]);
    memcpy(values, value, 4 * size);
  }
}

template <Dtype dtype>
void store_rows(const Attention& op, Device& device, const Batch& batch) {
  int size = op.cache->head_size, heads = op.cache->heads, rows = int(batch.rows.size());
  auto work = [&](int head, int first, int end, int thread) {
    float* key = device.local[thread].get<float>(round_up(size, kGroup));
    HeadPages pages = op.cache->head(op.layer, head);
    for (int r = first; r < end; ++r) {
      const Row& row = batch.rows[r];
      const float* from = op.qkv.row(r) + (op.query_heads + head) * size;
      int page = row.pages[row.position / kPageTokens];
      rotate(from, op.angles.row(r), size, key);
      store_token<dtype>(key, from + heads * size, size, pages.keys(page), pages.values(page),
                         row.position % kPageTokens);
    }
  };
  int runs = rows > 2 * kPageTokens ? ceil_div(rows, 2 * kPageTokens) : std::min(rows, 2);
  device.pool.run(heads * runs, [&](int task, int thread) {
    work(task / runs, part_start(rows, task % runs, runs), part_start(rows, task % runs + 1, runs), thread);
  });
}

// `head` is rotated and padded. Lays it out in the order of a score's chain.
template <Dtype dtype>
void interleave_query(float* head, int size, float* out) {
  if constexpr (dtype == Dtype::kBfloat16) {
    round_all_to_bfloat16(head, size);
    if constexpr (!kPairDot)
      for (int i = 0; i < size; i += kLanes) store(head + i, exchange<1>(load<F>(head + i)));
  }
  for (int i = 0; i < size; i += 2, out += 2 * kTileRows) {
    if constexpr (kPairDot && dtype == Dtype::kBfloat16) store(out, pair_of(head + i));
    else memcpy(out, head + i, 8);
  }
}

// What the stripes give one query. Its weighted values follow, as [stripe][padded head].
struct alignas(kLineBytes) Partials {
  float maxima[kStripes], sums[kStripes];

  float* values() { return reinterpret_cast<float*>(this + 1); }
  static int floats(int size) { return sizeof(Partials) / 4 + kStripes * round_up(size, kGroup); }
};

// Hides all but the first `visible` positions of one query's scores in a page.
INLINE void hide_tail(float* scores, int visible) {
  UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
    store(scores + i, lane_numbers() + i < visible ? load<F>(scores + i) : splat(-kInfinity));
}

// Turns the scores of a few queries in a stripe into weights. `partials` is the first query's.
template <int Rows>
INLINE void exponentiate(float* scores, int pages, float* partials, int stride, int stripe) {
  float* end = scores + pages * kPageScores;
  F peaks[Rows];
  UNROLL for (F& peak : peaks) peak = splat(-kInfinity);
  for (float* page = scores; page != end; page += kPageScores)
    UNROLL for (int i = 0; i < Rows * kPageColumns; ++i)
      peaks[i / kPageColumns] = max(peaks[i / kPageColumns], load<F>(page + i * kLanes));
  UNROLL for (F& peak : peaks) peak = splat(largest(peak));
  RowSum totals[Rows];
  for (float* page = scores; page != end; page += kPageScores) {
    UNROLL for (int i = 0; i < Rows * kPageColumns; ++i) {
      F weights = exp(load<F>(page + i * kLanes) - peaks[i / kPageColumns]);
      store(page + i * kLanes, weights);
      totals[i / kPageColumns].part[i % kPageColumns] += weights;
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    auto* own = reinterpret_cast<Partials*>(partials + r * stride);
    own->maxima[stripe] = peaks[r][0], own->sums[stripe] = totals[r].total();
  }
}

// Merges stripes as ((0,4),(2,6)),((1,5),(3,7)). Those from `used` on are empty.
void merge(Partials& partials, int used, int size, float* out) {
  int padded = round_up(size, kGroup), count = 0;
  float *maxima = partials.maxima, *values = partials.values();
  auto each_pair = [&](auto visit) INLINED {
    UNROLL for (int half = kStripes / 2; half > 0; half /= 2)
      UNROLL for (int a = 0; a < half; ++a)
        if (a + half < used) visit(a, a + half);
  };
  // The factors depend only on the maxima, so one pass of exp gives them all.
  float factors[2 * kStripes] = {};
  each_pair([&](int a, int b) INLINED {
    float top = maxima[a] > maxima[b] ? maxima[a] : maxima[b];
    factors[count++] = maxima[a] - top, factors[count++] = maxima[b] - top;
    maxima[a] = top;
  });
  for (int i = 0; i < count; i += kLanes) store(factors + i, exp(load<F>(factors + i)));
  const float* factor = factors;
  each_pair([&](int a, int b) INLINED {
    F left = splat(*factor++), right = splat(*factor++);
    partials.sums[a] = fma(splat(partials.sums[b]), right, partials.sums[a] * left)[0];
    for (int i = 0; i < size; i += kLanes)
      store(values + a * padded + i, fma(load<F>(values + b * padded + i), right, load<F>(values + a * padded + i) * left));
  });
  int whole = size / kLanes * kLanes;
  for (int i = 0; i < whole; i += kLanes) store(out + i, load<F>(values + i) / partials.sums[0]);
  for (int i = whole; i < size; ++i) out[i] = values[i] / partials.sums[0];
}

template <Dtype dtype>
struct Task {
  static constexpr auto kScorers = for_each_height<kTileRows>([]<int Rows>() { return &score_tile<dtype, Rows>; });
  static constexpr auto kWeighers = for_each_height<kTileRows>([]<int Rows>() { return &weigh_tile<dtype, Rows>; });

  const Attention& op;
  const AttentionPlan& plan;
  int head, first_tile, end_tile;
  int size = op.cache->head_size, stride = Partials::floats(size), first_query = plan.tiles[first_tile].first;
  int end_query = plan.tiles[end_tile - 1].first + plan.tiles[end_tile - 1].count;
  int first_head = head * (op.query_heads / op.cache->heads);

  Partials& partials_of(float* all, int query) const {
    return *reinterpret_cast<Partials*>(all + (query - first_query) * stride);
  }

  // Returns where the partials are: in `partials`, or without that in `scratch`.
  float* attend(int first_stripe, int end_stripe, float* partials, Scratch& scratch) const {
    int longest = 0, padded = round_up(size, kGroup), tile_floats = kTileRows * padded;
    for (int q = first_query; q < end_query; ++q) longest = std::max(longest, plan.queries[q].visible);
    end_stripe = std::min(end_stripe, ceil_div(longest, kPageTokens));
    if (first_stripe >= end_stripe) return partials;
    int score_floats = ceil_div(longest, kPageTokens * kStripes) * kPageScores, tiles = end_tile - first_tile;
    float* rotated = scratch.get<float>(padded + score_floats + tiles * (tile_floats + kTileRows * stride));
    float *scores = rotated + padded, *queries = scores + score_floats;
    if (!partials) partials = queries + tiles * tile_floats;

    HeadPages pages = op.cache->head(op.layer, head);
    for (int q = first_query; q < end_query; ++q)
      for (int i = 0; i < size; i += kLineBytes / 4)
        prefetch(op.qkv.row(plan.queries[q].row) + (first_head + plan.queries[q].head) * size + i);
    for (int q = first_query; q < end_query; ++q) {
      const auto& query = plan.queries[q];
      int index = q - first_query, height = plan.tiles[0].count;
      rotate(op.qkv.row(query.row) + (first_head + query.head) * size, op.angles.row(query.row), size, rotated);
      interleave_query<dtype>(rotated, size, queries + index / height * tile_floats + index % height * 2);
    }
    for (int stripe = first_stripe; stripe < end_stripe; ++stripe)
      for (int t = 0; t < tiles; ++t)
        attend_tile(plan.tiles[first_tile + t], pages, stripe, queries + t * tile_floats, scores, partials);
    return partials;
  }

  void attend_tile(const AttentionPlan::Tile& tile, const HeadPages& pages, int stripe, const float* queries, float* scores,
                   float* partials) const {
    Stretch stretch = {.head = pages, .table = nullptr, .stripe = stripe, .from = 0, .to = 0, .head_size = size, .cached = tile.first > first_query && plan.queries[tile.first].shared > kStripes * kPageTokens};
    auto each_segment = [&](auto visit) INLINED {
      for (int i = tile.first_segment; i < tile.end_segment; ++i) {
        const auto& segment = plan.segments[i];
        stretch.table = segment.pages, stretch.from = segment.from, stretch.to = segment.to;
        visit(segment, stretch.before(segment.from / kPageTokens) < stretch.before(ceil_div(segment.to, kPageTokens)));
      }
    };
    each_segment([&](const auto& segment, bool in_stripe) {
      if (in_stripe)
        kScorers[segment.count - 1](stretch, queries + 2 * segment.first, op.scale, scores + segment.first * kPageTokens);
    });
    int counts[kTileRows];
    for (int r = 0; r < tile.count; ++r) {
      unsigned visible = plan.queries[tile.first + r].visible, last = (visible - 1) / kPageTokens;
      counts[r] = stretch.before(last + 1);
      if (int(last % kStripes) == stripe)
        hide_tail(scores + last / kStripes * kPageScores + r * kPageTokens, visible - last * kPageTokens);
    }
    // Three queries at once overlap their long chains of dependent steps.
    for (int r = 0, together; r < tile.count; r += together) {
      together = kLanes == 16 && r + 3 <= tile.count && counts[r + 1] == counts[r] && counts[r + 2] == counts[r] ? 3 : 1;
      float* own = partials + (tile.first + r - first_query) * stride;
      if (!counts[r]) continue;
      if (together == 3) exponentiate<3>(scores + r * kPageTokens, counts[r], own, stride, stripe);
      else exponentiate<1>(scores + r * kPageTokens, counts[r], own, stride, stripe);
    }
    each_segment([&](const auto& segment, bool in_stripe) {
      // A query's first segment also starts its chains, which a later one may need.
      if (!in_stripe && segment.from) return;
      float* values = partials_of(partials, tile.first + segment.first).values() + stripe * round_up(size, kGroup);
      kWeighers[segment.count - 1](stretch, scores + segment.first * kPageTokens, values, stride);
    });
  }

  void finish(float* partials) const {
    for (int q = first_query; q < end_query; ++q) {
      const auto& query = plan.queries[q];
      merge(partials_of(partials, q), ceil_div(query.visible, kPageTokens), size,
            op.output.row(query.output) + (first_head + query.head) * size);
    }
  }
};

template <Dtype dtype>
void run_attention(const Attention& op, Device& device, const Batch& batch, const AttentionPlan& plan) {
  store_rows<dtype>(op, device, batch);
  int tiles = int(plan.tiles.size()), heads = op.cache->heads, enough = 4 * device.pool.threads();
  if (!tiles) return;
  // Tiles that read the same pages stay in one task, even if its stripes must then be shared out.
  int sharing = 0;
  for (const auto& tile : plan.tiles) sharing += plan.queries[tile.first].shared > kStripes * kPageTokens;
  int runs = std::max(ceil_div(tiles, kTaskTiles), tiles - sharing);
  if (runs * heads * kStripes < enough) runs = std::min(tiles, ceil_div(enough, heads * kStripes));
  auto task_of = [&](int index) {
    int run = index % runs;
    return Task<dtype>{op, plan, index / runs, part_start(tiles, run, runs), part_start(tiles, run + 1, runs)};
  };
  if (runs * heads >= enough || device.pool.threads() == 1) {
    device.pool.run(runs * heads, [&](int index, int thread) {
      Task<dtype> task = task_of(index);
      task.finish(task.attend(0, kStripes, nullptr, device.local[thread]));
    });
    return;
  }
  size_t stride = Partials::floats(op.cache->head_size);
  float* shared = device.shared.get<float>(heads * plan.queries.size() * stride);
  std::vector<std::atomic<int>> done(runs * heads);
  device.pool.run(runs * heads * kStripes, [&](int index, int thread) {
    Task<dtype> task = task_of(index / kStripes);
    float* partials = shared + (task.head * plan.queries.size() + task.first_query) * stride;
    task.attend(index % kStripes, index % kStripes + 1, partials, device.local[thread]);
    if (++done[index / kStripes] == kStripes) task.finish(partials);
  });
}

}  // namespace

void rotary_angles(Device& device, const Batch& batch, const std::vector<float>& frequencies, Tensor output) {
  constexpr int kRun = 32;
  int rows = int(batch.rows.size()), half = int(frequencies.size());
  device.pool.run(ceil_div(rows, kRun), [&](int task, int) {
    for (int r = task * kRun; r < std::min(rows, (task + 1) * kRun); ++r) {
      float *out = output.row(r), position = float(batch.rows[r].position);
      // The angle is rounded to float32, as it was when the model was trained.
      for (int i = 0; i < half; ++i) cos_sin(position * frequencies[i], out[i], out[half + i]);
    }
  });
}

void Attention::run(Device& device, const Batch& batch, const AttentionPlan& plan) const {
  constexpr decltype(&run_attention<Dtype::kFloat32>) kRuns[] = {
      run_attention<Dtype::kFloat32>, run_attention<Dtype::kFloat16>, run_attention<Dtype::kBfloat16>};
  kRuns[int(cache->dtype)](*this, device, batch, plan);
}

}  // namespace isoserve

#include "attention.h"

#include "attention_tiles.h"

namespace isoserve {
namespace {

// A task takes up to this many tiles through one stripe at a time, while its pages are still cached.
constexpr int kTaskTiles = 72 / kTileRows;

void round_all_to_bfloat16(float* x, int size) {
  for (int i = 0; i < size; i += kLanes) store(x + i, round_to_bfloat16(load<F>(x + i)));
}

uint32_t pair_of(const float* x) { return load<uint32_t>(x) >> 16 | load<uint32_t>(x + 1); }

// Narrows padded values in place, keeping their order.
template <Dtype dtype>
void narrow(float* x, int size, float scale) {
  char* out = reinterpret_cast<char*>(x);
  for (int i = 0; dtype != Dtype::kFloat32 && i < size; i += kLanes) {
    using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
    F values = load<F>(x + i);
    if constexpr (dtype == Dtype::kFloat8) store_bytes(out + i, to_float8(values / scale));
    else if constexpr (dtype == Dtype::kBfloat16)
      store(out + 2 * i, __builtin_convertvector(U(round_to_bfloat16(values)) >> 16, Halves));
    else
      for (int k = 0; k < kLanes; ++k) store(out + 2 * (i + k), float_to_half(values[k]));
  }
}

template <Dtype dtype>
void store_token(const Attention& op, int row, int head, char* keys, char* values, int token, float* spare) {
  // A lane of keys holds a pair of bfloat16.
  constexpr int kBytes = size_of(dtype), kKeyBytes = dtype == Dtype::kBfloat16 ? 4 : kBytes;
  int size = op.cache->head_size;
  values += token * round_up(size, kGroup) * kBytes;
  op.heads.key(row, head, size, spare);
  narrow<dtype>(spare, size, op.key_scale);
  if (op.cache->latent) return void(memcpy(values, spare, size * kBytes));
  for (int at = 0; at < size * kBytes; at += kKeyBytes)
    memcpy(keys + at * kPageTokens + token * kKeyBytes, reinterpret_cast<char*>(spare) + at, kKeyBytes);
  std::fill(std::copy_n(op.heads.values.row(row) + head * size, size, spare), spare + round_up(size, kGroup), 0.0f);
  if constexpr (dtype == Dtype::kBfloat16) {
    for (int i = 0; i < size; i += 2 * kLanes)
      store(values + 2 * i,
            U(round_to_bfloat16(load<F>(spare + i))) >> 16 | U(round_to_bfloat16(load<F>(spare + i + kLanes))));
  } else {
    narrow<dtype>(spare, size, op.value_scale);
    memcpy(values, spare, size * kBytes);
  }
}

template <Dtype dtype>
void store_rows(const Attention& op, Device& device, const Batch& batch) {
  int rows = int(batch.rows.size()),
      runs = rows > 2 * kPageTokens ? ceil_div(rows, 2 * kPageTokens) : std::min(rows, 2);
  device.pool.run(op.cache->heads * runs, [&](int task, int thread) {
    float* spare = device.local[thread].get<float>(2 * round_up(op.cache->head_size, kGroup));
    HeadPages pages = op.cache->head(op.layer, task / runs);
    for (int r = part_start(rows, task % runs, runs), end = part_start(rows, task % runs + 1, runs); r < end; ++r) {
      const Row& row = batch.rows[r];
      int page = row.pages[row.position / kPageTokens];
      store_token<dtype>(op, r, task / runs, pages.keys(page), pages.values(page), row.position % kPageTokens, spare);
    }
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

INLINE void hide_head(float* scores, int hidden) {
  UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
    store(scores + i, lane_numbers() + i < hidden ? splat(-kInfinity) : load<F>(scores + i));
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

// Merges stripes as ((0,4),(2,6)),((1,5),(3,7)), skipping those with no bit in `used`. Gives the stripe that
// then holds the result.
int merge(Partials& partials, unsigned used, int size) {
  int padded = round_up(size, kGroup), count = 0, holders[kStripes], pairs[2 * kStripes];
  float *maxima = partials.maxima, *values = partials.values();
  UNROLL for (int stripe = 0; stripe < kStripes; ++stripe) holders[stripe] = used >> stripe & 1 ? stripe : -1;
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
      store(values + a * padded + i, fma(load<F>(values + b * padded + i), right, load<F>(values + a * padded + i) * left));
  }
  return holders[0];
}

// The stripes that hold any position that a query sees.
unsigned stripes_of(const AttentionPlan::Query& query) {
  int first = query.hidden / kPageTokens, pages = std::min(kStripes, ceil_div(query.visible, kPageTokens) - first);
  unsigned run = ((1u << pages) - 1) << first % kStripes;
  return (run | run >> kStripes) & ((1u << kStripes) - 1);
}

template <Dtype dtype>
constexpr auto kScorers = for_each_height<kTileRows>([]<int Rows>() { return &score_tile<dtype, Rows>; });
template <Dtype dtype>
constexpr auto kWeighers = for_each_height<kTileRows>([]<int Rows>() { return &weigh_tile<dtype, Rows>; });

// Scores two pages at a time, through a table of its own that names their transposed copies.
template <Dtype dtype>
void score_latents(const Stretch& stretch, int rows, const float* queries, float scale, float* scores, float* keys) {
  static constexpr int32_t kTable[2 * kStripes] = {0, 0, 0, 0, 0, 0, 0, 0, 1};
  constexpr Dtype kKeys = dtype == Dtype::kBfloat16 ? dtype : Dtype::kFloat32;
  size_t bytes = kPageTokens * round_up(stretch.head_size, kGroup) * size_of(kKeys);
  Stretch copies = {{reinterpret_cast<char*>(keys), 0, bytes, 0}, kTable, 0, 0, 0, stretch.head_size, 0, true};
  int end = stretch.before(ceil_div(stretch.to, kPageTokens));
  for (int index = stretch.before(ceil_div(stretch.from, kPageTokens)); index < end; index += 2) {
    int count = std::min(2, end - index);
    for (int i = 0; i < count; ++i)
      transpose_latents<dtype>(stretch.head.keys(stretch.table[stretch.page(index + i)]), stretch.upcoming(index + i), stretch.head_size, reinterpret_cast<F*>(copies.head.keys(i)));
    copies.to = (copies.page(count - 1) + 1) * kPageTokens;
    kScorers<kKeys>[rows - 1](copies, queries, scale, scores + index * kPageScores);
  }
}

template <Dtype dtype>
struct Task {
  static constexpr float kGain = dtype == Dtype::kFloat8 ? kFloat8Gain : 1;

  const Attention& op;
  const AttentionPlan& plan;
  int head, first_tile, end_tile;
  int size = op.cache->head_size, value_size = op.cache->value_size(), stride = Partials::floats(value_size);
  int first_query = plan.tiles[first_tile].first;
  int end_query = plan.tiles[end_tile - 1].first + plan.tiles[end_tile - 1].count;
  int first_head = head * (op.heads.count / op.cache->heads);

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
    int spare_floats = 2 * padded * (op.cache->latent ? kPageTokens : 1);
    float* spare = scratch.get<float>(spare_floats + score_floats + tiles * (tile_floats + kTileRows * stride));
    float *scores = spare + spare_floats, *queries = scores + score_floats;
    if (!partials) partials = queries + tiles * tile_floats;

    HeadPages pages = op.cache->head(op.layer, head);
    for (int q = first_query; q < end_query && !op.cache->latent; ++q)
      for (int i = 0; i < size; i += kLineBytes / 4)
        prefetch(op.heads.queries.row(plan.queries[q].row) + (first_head + plan.queries[q].head) * size + i);
    for (int q = first_query; q < end_query; ++q) {
      int index = q - first_query, height = plan.tiles[0].count;
      op.heads.query(plan.queries[q].row, first_head + plan.queries[q].head, size, spare);
      interleave_query<dtype>(spare, size, queries + index / height * tile_floats + index % height * 2);
    }
    for (int stripe = first_stripe; stripe < end_stripe; ++stripe)
      for (int t = 0; t < tiles; ++t)
        attend_tile(plan.tiles[first_tile + t], pages, stripe, queries + t * tile_floats, scores, partials, spare);
    return partials;
  }

  void attend_tile(const AttentionPlan::Tile& tile, const HeadPages& pages, int stripe, const float* queries, float* scores,
                   float* partials, float* spare) const {
    Stretch stretch = {.head = pages, .table = nullptr, .stripe = stripe, .from = 0, .to = 0, .head_size = size, .value_size = value_size, .cached = tile.first > first_query && plan.queries[tile.first].shared > kStripes * kPageTokens};
    auto each_segment = [&](auto visit) INLINED {
      for (int i = tile.first_segment; i < tile.end_segment; ++i) {
        const auto& segment = plan.segments[i];
        stretch.table = segment.pages, stretch.from = segment.from, stretch.to = segment.to;
        visit(segment, stretch.before(segment.from / kPageTokens) < stretch.before(ceil_div(segment.to, kPageTokens)));
      }
    };
    auto values_of = [&](int r) { return partials_of(partials, tile.first + r).values() + stripe * round_up(value_size, kGroup); };
    each_segment([&](const auto& segment, bool in_stripe) {
      if (!in_stripe) return;
      if (segment.opens) stretch.from -= stretch.from % kPageTokens;
      float scale = op.scale * op.key_scale * kGain, *own = scores + segment.first * kPageTokens;
      if (op.cache->latent) score_latents<dtype>(stretch, segment.count, queries + 2 * segment.first, scale, own, spare);
      else kScorers<dtype>[segment.count - 1](stretch, queries + 2 * segment.first, scale, own);
    });
    // Each query's pages in this stripe, from the first to the end.
    std::pair<int, int> seen[kTileRows];
    for (int r = 0; r < tile.count; ++r) {
      unsigned hidden = plan.queries[tile.first + r].hidden, first = hidden / kPageTokens;
      unsigned visible = plan.queries[tile.first + r].visible, last = (visible - 1) / kPageTokens;
      seen[r] = {stretch.before(first), stretch.before(last + 1)};
      if (int(last % kStripes) == stripe)
        hide_tail(scores + last / kStripes * kPageScores + r * kPageTokens, visible - last * kPageTokens);
      if (!hidden) continue;
      if (int(first % kStripes) == stripe) hide_head(scores + first / kStripes * kPageScores + r * kPageTokens, hidden - first * kPageTokens);
      // Only a segment from position 0 starts its own chains.
      std::fill_n(values_of(r), round_up(value_size, kGroup), 0.0f);
    }
    // Three queries at once overlap their long chains of dependent steps.
    for (int r = 0, together; r < tile.count; r += together) {
      together = kLanes == 16 && r + 3 <= tile.count && seen[r + 1] == seen[r] && seen[r + 2] == seen[r] ? 3 : 1;
      auto [first, end] = seen[r];
      float *own = partials + (tile.first + r - first_query) * stride, *from = scores + first * kPageScores + r * kPageTokens;
      if (first == end) continue;
      if (together == 3) exponentiate<3>(from, end - first, own, stride, stripe);
      else exponentiate<1>(from, end - first, own, stride, stripe);
    }
    each_segment([&](const auto& segment, bool in_stripe) {
      // A query's first segment also starts its chains, which a later one may need.
      if (in_stripe || !segment.from) kWeighers<dtype>[segment.count - 1](stretch, scores + segment.first * kPageTokens, values_of(segment.first), stride);
    });
  }

  void finish(float* all) const {
    constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
    for (int q = first_query; q < end_query; ++q) {
      const auto& query = plan.queries[q];
      Partials& partials = partials_of(all, q);
      int stripe = merge(partials, stripes_of(query), value_size), whole = value_size / kLanes * kLanes;
      float *values = partials.values() + stripe * round_up(value_size, kGroup), sum = partials.sums[stripe], scale = op.value_scale * kGain;
      // Latents in bfloat16 were weighed as a vector of even dimensions and one of odd.
      for (int i = 0; dtype == Dtype::kBfloat16 && i < op.cache->latent; i += 2 * kLanes) {
        F even = load<F>(values + i), odd = load<F>(values + i + kLanes);
        store(values + i, zip<0>(even, odd, kEach)), store(values + i + kLanes, zip<kLanes / 2>(even, odd, kEach));
      }
      float* out = op.output.row(query.output) + (first_head + query.head) * value_size;
      for (int i = 0; i < whole; i += kLanes) store(out + i, load<F>(values + i) / sum * scale);
      for (int i = whole; i < value_size; ++i) out[i] = values[i] / sum * scale;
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
  size_t stride = Partials::floats(op.cache->value_size());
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

void Attention::run(Device& device, const Batch& batch, const AttentionPlan& plan) const {
  constexpr decltype(&run_attention<Dtype::kFloat32>) kRuns[] = {
      run_attention<Dtype::kFloat32>, run_attention<Dtype::kFloat16>, run_attention<Dtype::kBfloat16>, run_attention<Dtype::kFloat8>};
  kRuns[int(cache->dtype)](*this, device, batch, plan);
}

}  // namespace isoserve

#include "attention.h"

#include "cache_kernels.h"
#include "stripes.h"

namespace isoserve {
namespace {

// A task takes up to this many tiles through one stripe at a time, while its pages are in the CPU's cache.
constexpr int kTaskTiles = 72 / kTileRows;

// Masks all but the first `visible` positions of one query's scores in a page.
INLINE void mask_tail(float* scores, int visible) {
  UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
    store(scores + i, lane_numbers() + i < visible ? load<F>(scores + i) : splat(-kInfinity));
}

INLINE void mask_head(float* scores, int hidden) {
  UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
    store(scores + i, lane_numbers() + i < hidden ? splat(-kInfinity) : load<F>(scores + i));
}

// The score of a position that sparse attention leaves out. It is finite, so that a stripe which has no other
// position still merges, with a weight of exactly zero.
constexpr float kUnselected = -1e30f;

INLINE void mask_unselected(float* scores, int selected) {
  UNROLL for (int i = 0; i < kPageTokens; i += kLanes)
    store(scores + i, (selected >> i & 1 << lane_numbers()) != 0 ? load<F>(scores + i) : splat(kUnselected));
}

// Turns the scores of a few queries in a stripe into unnormalized softmax weights, and records each query's maximum
// and sum. `partials` is the first query's.
template <int Rows>
INLINE void exponentiate(float* scores, int pages, float* partials, int stride, int stripe) {
  float* end = scores + pages * kPageScores;
  F peaks[Rows];
  UNROLL for (F& peak : peaks)
    peak = splat(-kInfinity);
  for (float* page = scores; page != end; page += kPageScores) UNROLL
    for (int i = 0; i < Rows * kPageColumns; ++i)
      peaks[i / kPageColumns] = max(peaks[i / kPageColumns], load<F>(page + i * kLanes));
  UNROLL for (F& peak : peaks)
    peak = splat(largest(peak));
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

// The work that a thread takes at a time: a range of the plan's tiles, for one KV head.
struct Task {
  const Attention& op;
  const AttentionPlan& plan;
  int head, first_tile, end_tile;
  const CacheKernels& kernels = cache_kernels(op.cache->dtype);
  int size = op.cache->head_size, value_size = op.cache->value_size(), stride = Partials::floats(value_size);
  int first_query = plan.tiles[first_tile].first;
  int end_query = plan.tiles[end_tile - 1].first + plan.tiles[end_tile - 1].count;
  int first_head = head * (op.heads.count / op.cache->heads);

  int input_row(int query) const { return op.heads.selected ? plan.queries[query].output : plan.queries[query].row; }

  Partials& partials_of(float* all, int query) const {
    return *reinterpret_cast<Partials*>(all + (query - first_query) * stride);
  }

  // Attends over these stripes, and returns the partial results. They go in `partials`, or in `scratch` if it is null.
  float* attend(int first_stripe, int end_stripe, float* partials, Scratch& scratch) const {
    int longest = 0, padded = round_up(size, kGroup), tile_floats = kTileRows * padded;
    for (int q = first_query; q < end_query; ++q) longest = std::max(longest, plan.queries[q].visible);
    end_stripe = std::min(end_stripe, ceil_div(longest, kPageTokens));
    if (first_stripe >= end_stripe || (partials && !op.cache->holds(first_stripe))) return partials;
    int score_floats = ceil_div(longest, kPageTokens * kStripes) * kPageScores, tiles = end_tile - first_tile;
    int buffer_floats = 2 * padded * (op.cache->latent ? kPageTokens : 1);
    float* buffer = scratch.get<float>(buffer_floats + score_floats + tiles * (tile_floats + kTileRows * stride));
    float *scores = buffer + buffer_floats, *queries = scores + score_floats;
    if (!partials) partials = queries + tiles * tile_floats;

    HeadPages pages = op.cache->head(op.layer, head);
    for (int q = first_query; q < end_query && !op.cache->latent; ++q)
      for (int i = 0; i < size; i += kLineBytes / 4)
        prefetch(op.heads.queries.row(input_row(q)) + (first_head + plan.queries[q].head) * size + i);
    for (int q = first_query; q < end_query; ++q) {
      int index = q - first_query, height = plan.tiles[0].count;
      op.heads.query(input_row(q), first_head + plan.queries[q].head, size, buffer);
      kernels.interleave(buffer, size, queries + index / height * tile_floats + index % height * 2);
    }
    for (int stripe = first_stripe; stripe < end_stripe; ++stripe)
      for (int t = 0; op.cache->holds(stripe) && t < tiles; ++t)
        attend_tile(plan.tiles[first_tile + t], pages, stripe, queries + t * tile_floats, scores, partials, buffer);
    return partials;
  }

  void attend_tile(const AttentionPlan::Tile& tile, const HeadPages& pages, int stripe, const float* queries,
                   float* scores, float* partials, float* buffer) const {
    StripeRange range = {
        .head = pages,
        .table = nullptr,
        .stripe = stripe,
        .from = 0,
        .to = 0,
        .head_size = size,
        .value_size = value_size,
        .cached = tile.first > first_query && plan.queries[tile.first].shared > kStripes * kPageTokens};
    auto each_segment = [&](auto visit) INLINED {
      for (int i = tile.first_segment; i < tile.end_segment; ++i) {
        const auto& segment = plan.segments[i];
        range.table = segment.pages, range.from = segment.from, range.to = segment.to;
        visit(segment, range.before(segment.from / kPageTokens) < range.before(ceil_div(segment.to, kPageTokens)));
      }
    };
    auto values_of = [&](int r) {
      return partials_of(partials, tile.first + r).values() + stripe * round_up(value_size, kGroup);
    };
    each_segment([&](const auto& segment, bool in_stripe) {
      if (!in_stripe) return;
      if (segment.opens) range.from -= range.from % kPageTokens;
      float scale = op.scale * op.key_scale * op.cache->gain(), *own = scores + segment.first * kPageTokens;
      if (op.cache->latent) kernels.score_latent(range, segment.count, queries + 2 * segment.first, scale, own, buffer);
      else kernels.scorers[segment.count - 1](range, queries + 2 * segment.first, scale, own);
    });
    // Each query's pages in this stripe, from the first to the end.
    std::pair<int, int> seen[kTileRows];
    for (int r = 0; r < tile.count; ++r) {
      unsigned hidden = plan.queries[tile.first + r].hidden, first = hidden / kPageTokens;
      unsigned visible = plan.queries[tile.first + r].visible, last = (visible - 1) / kPageTokens;
      seen[r] = {range.before(first), range.before(last + 1)};
      for (int index = seen[r].first; op.mask.data && index < seen[r].second; ++index) {
        auto* pages = reinterpret_cast<const uint16_t*>(op.mask.row(plan.queries[tile.first + r].row));
        mask_unselected(scores + index * kPageScores + r * kPageTokens, pages[range.page(index)]);
      }
      if (int(last % kStripes) == stripe)
        mask_tail(scores + last / kStripes * kPageScores + r * kPageTokens, visible - last * kPageTokens);
      if (!hidden) continue;
      if (int(first % kStripes) == stripe)
        mask_head(scores + first / kStripes * kPageScores + r * kPageTokens, hidden - first * kPageTokens);
      // The kernel starts its sums from zero only in a segment that starts at position 0, and this query has none.
      std::fill_n(values_of(r), round_up(value_size, kGroup), 0.0f);
    }
    // Three queries at once overlap their long chains of dependent steps.
    for (int r = 0, together; r < tile.count; r += together) {
      together = kLanes == 16 && r + 3 <= tile.count && seen[r + 1] == seen[r] && seen[r + 2] == seen[r] ? 3 : 1;
      auto [first, end] = seen[r];
      float *own = partials + (tile.first + r - first_query) * stride,
            *from = scores + first * kPageScores + r * kPageTokens;
      if (first == end) continue;
      if (together == 3) exponentiate<3>(from, end - first, own, stride, stripe);
      else exponentiate<1>(from, end - first, own, stride, stripe);
    }
    each_segment([&](const auto& segment, bool in_stripe) {
      // A segment from position 0 runs even with no page in this stripe, because it zeroes the sums for later ones.
      if (in_stripe || !segment.from)
        kernels.weighers[segment.count - 1](range, scores + segment.first * kPageTokens, values_of(segment.first),
                                            stride);
    });
  }

  void finish(float* all) const {
    const Cache& cache = *op.cache;
    unsigned held = 255 / ((1 << cache.parts) - 1) << cache.part;
    for (int q = first_query; q < end_query; ++q) {
      const auto& query = plan.queries[q];
      Partials& partials = partials_of(all, q);
      unsigned used = stripes_of(query.hidden, query.visible) & held;
      float* out =
          op.output.row(query.output) + (first_head + query.head) * (cache.parts > 1 ? piece_width(cache) : value_size);
      if (!used) continue;
      int stripe = merge(partials, used, value_size), padded = round_up(value_size, kGroup);
      float* values = partials.values() + stripe * padded;
      // A bfloat16 latent was summed as a vector of even dimensions and one of odd, so its order is restored here.
      for (int i = 0; cache.dtype == Dtype::kBfloat16 && i < cache.latent; i += 2 * kLanes) {
        constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
        F even = load<F>(values + i), odd = load<F>(values + i + kLanes);
        store(values + i, zip<0>(even, odd, kEach)), store(values + i + kLanes, zip<kLanes / 2>(even, odd, kEach));
      }
      if (cache.parts == 1) {
        normalize(partials, stripe, cache, op.value_scale,
                  op.sinks.empty() ? nullptr : &op.sinks[first_head + query.head], out);
      } else {
        std::copy_n(values, padded, out);
        out[padded] = partials.maxima[stripe], out[padded + 1] = partials.sums[stripe];
      }
    }
  }
};

}  // namespace

void Attention::store(Device& device, const Batch& batch) const {
  int rows = int(batch.rows.size()),
      runs = rows > 2 * kPageTokens ? ceil_div(rows, 2 * kPageTokens) : std::min(rows, 2);
  device.pool.run(cache->heads * runs, [&](int task, int thread) {
    float* buffer = device.local[thread].get<float>(2 * round_up(cache->head_size, kGroup));
    HeadPages pages = cache->head(layer, task / runs);
    for (int r = part_start(rows, task % runs, runs), end = part_start(rows, task % runs + 1, runs); r < end; ++r) {
      const Row& row = batch.rows[r];
      if (!cache->holds(row.position / kPageTokens)) continue;
      int page = batch.page_table(r, table)[row.position / kPageTokens];
      cache_kernels(cache->dtype)
          .store(*this, r, task / runs, pages.keys(page), pages.values(page), row.position % kPageTokens, buffer);
    }
  });
}

void Attention::run(Device& device, const Batch& batch, const AttentionPlan& plan) const {
  const Attention& op = *this;
  if (heads.keys.data) store(device, batch);
  int tiles = int(plan.tiles.size()), kv_heads = cache->heads, enough = 4 * device.pool.threads();
  if (!tiles) return;
  // Tiles that read the same pages stay in one task, even if threads must then divide its stripes.
  int sharing = 0;
  for (const auto& tile : plan.tiles) sharing += plan.queries[tile.first].shared > kStripes * kPageTokens;
  int runs = std::max(ceil_div(tiles, kTaskTiles), tiles - sharing);
  if (runs * kv_heads * kStripes < enough) runs = std::min(tiles, ceil_div(enough, kv_heads * kStripes));
  auto task_of = [&](int index) {
    int run = index % runs;
    return Task{op, plan, index / runs, part_start(tiles, run, runs), part_start(tiles, run + 1, runs)};
  };
  if (runs * kv_heads >= enough || device.pool.threads() == 1) {
    device.pool.run(runs * kv_heads, [&](int index, int thread) {
      Task task = task_of(index);
      task.finish(task.attend(0, kStripes, nullptr, device.local[thread]));
    });
    return;
  }
  size_t stride = Partials::floats(op.cache->value_size());
  float* shared = device.shared.get<float>(kv_heads * plan.queries.size() * stride);
  std::vector<std::atomic<int>> done(runs * kv_heads);
  device.pool.run(runs * kv_heads * kStripes, [&](int index, int thread) {
    Task task = task_of(index / kStripes);
    float* partials = shared + (task.head * plan.queries.size() + task.first_query) * stride;
    task.attend(index % kStripes, index % kStripes + 1, partials, device.local[thread]);
    if (++done[index / kStripes] == kStripes) task.finish(partials);
  });
}

void JoinPieces::run(Device& device, const Batch& batch, bool logits_rows_only) const {
  int size = cache->value_size(), padded = round_up(size, kGroup), heads = output.width / size;
  device.pool.run(batch.count(logits_rows_only), [&](int r, int thread) {
    int row = logits_rows_only ? batch.logits_rows[r] : r;
    unsigned used = stripes_of(first_visible(batch.rows[row].position, window), batch.visible(row, sees_ahead));
    // In the merge, each rank's piece takes the place of that rank's lowest stripe.
    for (int half = kStripes / 2; half >= cache->parts; half /= 2) used = (used | used >> half) & ((1 << half) - 1);
    auto& partials = *reinterpret_cast<Partials*>(device.local[thread].get<float>(Partials::floats(size)));
    for (int head = 0; head < heads; ++head) {
      for (int part = 0; part < cache->parts; ++part) {
        const float* piece = pieces.row(r) + (part * heads + head) * piece_width(*cache);
        std::copy_n(piece, padded, partials.values() + part * padded);
        partials.maxima[part] = piece[padded], partials.sums[part] = piece[padded + 1];
      }
      normalize(partials, merge(partials, used, size), *cache, value_scale, sinks.empty() ? nullptr : &sinks[head],
                output.row(r) + head * size);
    }
  });
}

}  // namespace isoserve

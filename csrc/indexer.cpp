#include "indexer.h"

#include "cache_kernels.h"

namespace isoserve {
namespace {

// Adds up the row's scores for the positions below `visible`, in whole pages.
void score_positions(const Indexer& indexer, const Batch& batch, int row, int visible, float* totals, float* space) {
  const Attention& op = indexer.scores;
  const CacheKernels& kernels = cache_kernels(op.cache->dtype);
  int size = op.cache->head_size, padded = round_up(size, kGroup), pages = ceil_div(visible, kPageTokens);
  float *buffer = space, *queries = buffer + 2 * kPageTokens * padded, *scores = queries + kTileRows * padded;
  std::fill_n(totals, pages * kPageTokens, 0.0f);
  for (int first = 0; first < op.heads.count; first += kTileRows) {
    int count = std::min(kTileRows, op.heads.count - first);
    for (int head = 0; head < count; ++head) {
      op.heads.query(row, first + head, size, buffer);
      kernels.interleave(buffer, size, queries + 2 * head);
    }
    for (int stripe = 0; stripe < std::min(kStripes, pages); ++stripe) {
      StripeRange range = {
          op.cache->head(op.layer, 0), batch.page_table(row, op.table), stripe, 0, visible, size, 0, false};
      kernels.score_latent(range, count, queries, op.scale, scores, buffer);
      for (int index = 0; index < range.before(pages); ++index) {
        for (int k = 0; k < kPageTokens; k += kLanes) {
          float* total = totals + range.page(index) * kPageTokens + k;
          F sum = load<F>(total);
          for (int head = 0; head < count; ++head) {
            F score = load<F>(scores + index * kPageScores + head * kPageTokens + k);
            sum = fma(splat(indexer.head_weights.row(row)[first + head]), score < 0 ? F{} : score, sum);
          }
          store(total, sum);
        }
      }
    }
  }
}

// Returns a number that is lower for a higher score, and then for a lower position. A NaN counts as the highest.
uint64_t rank_of(float score, int position) {
  uint32_t bits = score == score ? std::bit_cast<uint32_t>(score + 0.0f) : 0x7fffffff;
  return uint64_t(bits >> 31 ? bits : ~bits ^ 0x80000000) << 32 | uint32_t(position);
}

}  // namespace

void Indexer::run(Device& device, const Batch& batch) const {
  scores.store(device, batch);
  device.pool.run(int(batch.rows.size()), [&](int row, int thread) {
    int visible = batch.rows[row].position + 1, pages = ceil_div(visible, kPageTokens);
    auto* mask = reinterpret_cast<uint32_t*>(scores.output.row(row));
    std::fill_n(mask, ceil_div(visible, 32), visible <= top ? ~0u : 0);
    if (visible <= top) return;
    int padded = round_up(scores.cache->head_size, kGroup);
    size_t positions = pages * kPageTokens;
    size_t space = (2 * kPageTokens + kTileRows) * padded + ceil_div(pages, kStripes) * kPageScores;
    float* totals = device.local[thread].get<float>(3 * positions + space);
    auto* ranks = reinterpret_cast<uint64_t*>(totals + positions);
    score_positions(*this, batch, row, visible, totals, totals + 3 * positions);
    for (int position = 0; position < visible; ++position) ranks[position] = rank_of(totals[position], position);
    std::nth_element(ranks, ranks + top, ranks + visible);
    for (int i = 0; i < top; ++i) mask[uint32_t(ranks[i]) / 32] |= 1u << ranks[i] % 32;
  });
}

}  // namespace isoserve

// A score is one chain over a head's dimensions, and each dimension of a result is one chain over the positions.
#include "encoder_attention.h"

namespace isoserve {
namespace {

// A task takes this many queries of one head, so that a long input keeps every thread busy.
constexpr int kTaskQueries = 264;
constexpr int kStrip = 2 * kLanes;

// Multiplies `Rows` rows of `left` by `right`, which is stored as [strip][depth][kStrip] with its strips
// `strip_stride` apart.
template <int Rows>
void multiply_strips(const float* left, int left_stride, const float* right, int strip_stride, int depth, int width,
                     float* out, int out_stride) {
  for (int column = 0; column < width; column += kStrip) {
    F sums[Rows][2] = {};
    const float* strip = right + column / kStrip * strip_stride;
    for (int k = 0; k < depth; ++k, strip += kStrip) {
      F first = load<F>(strip), second = load<F>(strip + kLanes);
      UNROLL for (int r = 0; r < Rows; ++r) {
        F factor = splat(left[r * left_stride + k]);
        sums[r][0] = fma(factor, first, sums[r][0]), sums[r][1] = fma(factor, second, sums[r][1]);
      }
    }
    UNROLL for (int r = 0; r < Rows; ++r)
      store(out + r * out_stride + column, sums[r][0]), store(out + r * out_stride + column + kLanes, sums[r][1]);
  }
}

constexpr auto kStripKernels = for_each_height<kTileRows>([]<int Rows>() { return multiply_strips<Rows>; });

struct EncoderTask {
  const EncoderAttention& op;
  QueryRun run;
  int head, size = op.output.width / op.heads.count, padded = round_up(size, kGroup);
  // The keys that any of the queries sees. The first is a multiple of kGroup, so a row's sum has a fixed order.
  int first_key = visible_from(run.first) / kGroup * kGroup, num_keys = visible_to(run.end - 1) - first_key;
  int key_stride = round_up(num_keys, kGroup) + kLineBytes / 4;

  int visible_from(int query) const { return op.reach ? std::max(0, query - op.reach) : 0; }
  int visible_to(int query) const { return op.reach ? std::min(run.length, query + op.reach + 1) : run.length; }

  // Writes the keys in strips of positions, and the values in strips of dimensions.
  // `spare` holds 2 * kLanes heads.
  void pack(float* keys, float* values, float* spare) const {
    for (int first = 0; first < round_up(num_keys, kGroup); first += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        int row = run.first_row + first_key + std::min(first + i, num_keys - 1);
        op.heads.key(row, head, size, spare + i * padded);
        const float* value = op.heads.values.row(row) + head * size;
        for (int k = 0; k < padded; k += kLanes)
          store(values + (k / kStrip * key_stride + first + i) * kStrip + k % kStrip,
                k < size ? load_some(value + k, size - k) : F{});
      }
      for (int k = 0; k < size; k += kLanes) {
        F block[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i)
          block[i] = load<F>(spare + i * padded + k);
        transpose(block);
        UNROLL for (int i = 0; i < kLanes; ++i)
          store(keys + (first / kStrip * padded + k + i) * kStrip + first % kStrip, block[i]);
      }
    }
  }

  // Turns a query's scores for the positions from `from` into unnormalized weights, and returns their sum.
  float weigh(float* scores, int query, int from, int width) const {
    for (int i = 0; i < width; i += kLanes) store(scores + i, load<F>(scores + i) * op.scale);
    if (int count = int(op.biases.size()) / op.heads.count) {
      const float* biases = &op.biases[head * count];
      for (int i = 0; i < width; ++i) scores[i] += biases[std::clamp(from + i - query + count / 2, 0, count - 1)];
    }
    std::fill(scores, scores + visible_from(query) - from, -kInfinity);
    std::fill(scores + visible_to(query) - from, scores + width, -kInfinity);
    // Two maxima at once overlap their chains of dependent steps.
    F peaks[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int i = 0; i < width; i += kStrip)
      peaks[0] = max(peaks[0], load<F>(scores + i)), peaks[1] = max(peaks[1], load<F>(scores + i + kLanes));
    F peak = splat(largest(max(peaks[0], peaks[1])));
    RowSum sum;
    for (int i = 0; i < width; i += kSumLanes) {
      UNROLL for (int part = 0; part < kSumVectors; ++part) {
        F weights = exp(load<F>(scores + i + part * kLanes) - peak);
        store(scores + i + part * kLanes, weights);
        sum.part[part] += weights;
      }
    }
    return sum.total();
  }

  void attend(Scratch& scratch) const {
    float* keys = scratch.get<float>((2 * padded + kTileRows) * key_stride + 2 * (kLanes + kTileRows) * padded);
    float *values = keys + padded * key_stride, *scores = values + padded * key_stride;
    float* rows = scores + kTileRows * key_stride;
    pack(keys, values, rows);
    for (int first = run.first; first < run.end; first += kTileRows) {
      int count = std::min(kTileRows, run.end - first), from = visible_from(first) / kGroup * kGroup;
      int seen = visible_to(first + count - 1) - from, width = round_up(seen, std::max(kStrip, kSumLanes));
      auto multiply = kStripKernels[count - 1];
      for (int r = 0; r < count; ++r) op.heads.query(run.first_row + first + r, head, size, rows + r * padded);
      multiply(rows, padded, keys + (from - first_key) * padded, padded * kStrip, size, width, scores, key_stride);
      float sums[kTileRows];
      for (int r = 0; r < count; ++r) sums[r] = weigh(scores + r * key_stride, first + r, from, width);
      multiply(scores, key_stride, values + (from - first_key) * kStrip, key_stride * kStrip, seen, padded, rows,
               padded);
      for (int r = 0; r < count; ++r) {
        float* out = op.output.row(run.first_row + first + r) + head * size;
        for (int k = 0; k < size; k += kLanes) store_some(out + k, load<F>(rows + r * padded + k) / sums[r], size - k);
      }
    }
  }
};

}  // namespace

void EncoderAttention::run(Device& device, const Batch& batch) const {
  std::vector<QueryRun> inputs;
  for (int end = int(batch.rows.size()), length; end > 0; end -= length) {
    length = batch.rows[end - 1].position + 1;
    inputs.push_back({end - length, length, 0, length});
  }
  run(device, inputs);
}

void EncoderAttention::run(Device& device, std::span<const QueryRun> whole_runs) const {
  // Each task copies its head's keys, so tasks are larger where the heads alone keep the threads busy.
  int task_queries = heads.count >= 4 * device.pool.threads() ? 4 * kTaskQueries : kTaskQueries;
  std::vector<QueryRun> runs;
  for (auto [first_row, length, first, end] : whole_runs)
    for (; first < end; first += task_queries)
      runs.push_back({first_row, length, first, std::min(end, first + task_queries)});
  device.pool.run(int(runs.size()) * heads.count, [&](int task, int thread) {
    EncoderTask{*this, runs[task / heads.count], task % heads.count}.attend(device.local[thread]);
  });
}

}  // namespace isoserve

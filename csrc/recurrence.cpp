// A step takes two jobs. The first convolves each row, including the accepted draft tokens that the state has yet to
// see. The second scans each head of each sequence through its rows, and saves the latest inputs for the next step.
#include "recurrence.h"

#include <cmath>

#include "activation.h"

namespace isoserve {
namespace {

constexpr int kSlabVectors = kSlabColumns / kLanes;
constexpr float kL2Epsilon = 1e-6f;
using Rule = Recurrence::Rule;

// One sequence's part of the step.
struct Run {
  const StatePlan& plan;
  // The batch's row of position `plan.start`, and the row of `mixed` of position `plan.source.position`.
  int first_row, first_mixed;
};

struct Step {
  const Recurrence& op;
  // For each row: the convolved channels, then each head's decay, then each head's gain for its update.
  Tensor mixed;

  float* state(int index) const { return op.states + index * op.state_stride + op.offset; }

  // Returns the columns of `inputs[part]` at a position, or null before the sequence's start. The part starts at
  // `column` in the history.
  const float* input(const Run& run, int position, int part, int column) const {
    const StatePlan& plan = run.plan;
    if (position < 0) return nullptr;
    if (position >= plan.start) return op.inputs[part].row(run.first_row + position - plan.start);
    size_t row = position - plan.source.position + op.kernel_size - 1;
    return state(plan.source.state) + row * op.history_width() + column;
  }

  void convolve(const Run& run, int position, float* out) const {
    for (int part = 0, column = 0; part < 3; column += op.inputs[part++].width) {
      int width = op.inputs[part].width;
      const float* rows[kMaxKernelSize];
      for (int tap = 0; tap < op.kernel_size; ++tap)
        rows[tap] = input(run, position + tap + 1 - op.kernel_size, part, column);
      for (int k = 0; k < width; k += kLanes) {
        F sum = {};
        const float* weights = &op.taps[column + k];
        for (int tap = 0; tap < op.kernel_size; ++tap, weights += op.channels())
          if (rows[tap]) sum = fma(load_some(weights, width - k), load_some(rows[tap] + k, width - k), sum);
        if (!op.bias.empty()) sum += load_some(&op.bias[column + k], width - k);
        store_some(out + column + k, op.rule == Rule::kConvolution ? sum : silu(sum), width - k);
      }
    }
  }

  // Gives each key a length of 1, and each query a length of 1 / sqrt(key_size).
  void normalize_heads(float* x) const {
    for (int head = 0; head < 2 * op.key_heads; ++head, x += op.key_size) {
      RowSum squares;
      for (int k = 0; k < op.key_size; k += kLanes) {
        F values = load_some(x + k, op.key_size - k), &sum = squares.part[k / kLanes % kSumVectors];
        sum = fma(values, values, sum);
      }
      float scale = 1 / std::sqrt(squares.total() + kL2Epsilon);
      if (head < op.key_heads) scale /= std::sqrt(float(op.key_size));
      for (int k = 0; k < op.key_size; k += kLanes)
        store_some(x + k, load_some(x + k, op.key_size - k) * scale, op.key_size - k);
    }
  }

  void compute_gates(const Run& run, int position, float* decays, float* gains) const {
    const float* steps = input(run, position, 3, op.channels());
    for (int k = 0; k < op.heads; k += kLanes) {
      int count = op.heads - k;
      F step = softplus(load_some(steps + k, count) + load_some(&op.step_biases[k], count));
      step = step < op.min_step ? splat(op.min_step) : step > op.max_step ? splat(op.max_step) : step;
      store_some(decays + k, exp(-exp(load_some(&op.log_rates[k], count)) * step), count);
      if (op.rule == Rule::kDelta)
        step = 1 / inverse_sigmoid(load_some(input(run, position, 4, op.channels() + op.heads) + k, count));
      store_some(gains + k, step, count);
    }
  }

  void prepare_row(const Run& run, int position) const {
    const StatePlan& plan = run.plan;
    if (op.rule == Rule::kConvolution) {
      if (position >= plan.start) convolve(run, position, op.output.row(run.first_row + position - plan.start));
      return;
    }
    float* out = mixed.row(run.first_mixed + position - plan.source.position);
    convolve(run, position, out);
    if (op.rule == Rule::kDelta) normalize_heads(out);
    compute_gates(run, position, out + op.channels(), out + op.channels() + op.heads);
  }

  // Takes one slab of a head's state through the run's rows. `spare` holds a slab.
  template <bool Delta>
  void scan(const Run& run, int head, int first_column, float* spare) const {
    const StatePlan& plan = run.plan;
    const int size = op.key_size, keys_at = op.key_heads * size, slab_floats = size * kSlabColumns;
    size_t place = op.history_floats() + head * op.head_floats() + first_column * size;
    const float* from = spare;
    if (plan.source.state < 0) std::fill_n(spare, slab_floats, 0.0f);
    else from = state(plan.source.state) + place;
    int query_at = (head + op.first_head) / op.heads_per_key * size, column = head * op.value_size + first_column;
    int columns = op.value_size - first_column;
    const float* row = mixed.row(run.first_mixed);

    // What the state recalls for the current key. Each token's pass computes it for the next token.
    F recalled[kSlabVectors] = {};
    for (int i = 0; Delta && i < size; ++i) UNROLL
      for (int v = 0; v < kSlabVectors; ++v)
        recalled[v] =
            fma(load<F>(from + i * kSlabColumns + v * kLanes), splat(row[keys_at + query_at + i]), recalled[v]);

    for (int position = plan.source.position; position < plan.end; ++position, row += mixed.stride) {
      const float *query = row + query_at, *key = query + keys_at, *values = row + 2 * keys_at + column;
      const float* next_key = position + 1 < plan.end ? key + mixed.stride : key;
      F decay = splat(row[op.channels() + head]), gain = splat(row[op.channels() + op.heads + head]);
      F updates[kSlabVectors], sums[kSlabVectors] = {};
      UNROLL for (int v = 0; v < kSlabVectors; ++v) {
        F value = load_some(values + v * kLanes, columns - v * kLanes);
        updates[v] = (Delta ? fma(-decay, recalled[v], value) : value) * gain, recalled[v] = F{};
      }
      // Draft tokens leave the target as it is.
      float* to = position < plan.target.position ? state(plan.target.state) + place : spare;
      const float* ahead = position == plan.source.position ? from + slab_floats : to;
      for (int i = 0; i < size; ++i) {
        prefetch(ahead + i * kSlabColumns), prefetch(ahead + i * kSlabColumns + kSlabColumns / 2);
        UNROLL for (int v = 0; v < kSlabVectors; ++v) {
          F entry = fma(splat(key[i]), updates[v], load<F>(from + i * kSlabColumns + v * kLanes) * decay);
          store(to + i * kSlabColumns + v * kLanes, entry);
          sums[v] = fma(entry, splat(query[i]), sums[v]);
          if constexpr (Delta) recalled[v] = fma(entry, splat(next_key[i]), recalled[v]);
        }
      }
      from = to;
      for (auto [snapshot, at] : plan.snapshots)
        if (snapshot >= 0 && at == position + 1) std::copy_n(to, slab_floats, state(snapshot) + place);
      if (position < plan.start) continue;
      float* out = op.output.row(run.first_row + position - plan.start) + column;
      UNROLL for (int v = 0; v < kSlabVectors; ++v) {
        int count = columns - v * kLanes;
        if constexpr (!Delta) sums[v] = fma(splat(op.skips[head]), load_some(values + v * kLanes, count), sums[v]);
        store_some(out + v * kLanes, sums[v], count);
      }
    }
  }

  // Saves the inputs from the convolution's reach before `at` up to `end`. Rows move down in a state that is also
  // the source, so they go in rising order.
  void save_history(const Run& run, StatePlan::At at, int end) const {
    int first = at.position + 1 - op.kernel_size;
    for (int position = std::max(0, first); position < end; ++position) {
      float* row = state(at.state) + size_t(position - first) * op.history_width();
      for (int part = 0, column = 0; part < 5; column += op.inputs[part++].width)
        if (int width = op.inputs[part].width)
          memmove(row + column, input(run, position, part, column), width * sizeof(float));
    }
  }

  void save_histories(const Run& run) const {
    for (StatePlan::At snapshot : run.plan.snapshots)
      if (snapshot.state >= 0) save_history(run, snapshot, snapshot.position);
    save_history(run, run.plan.target, run.plan.end);
  }
};

}  // namespace

void StatePlan::check(const Span& span, int num_states) const {
  require(start == span.start && end == span.start + span.count, "the state's plan is another span's");
  require(source.state >= -1 && source.state < num_states && target.state >= 0 && target.state < num_states,
          "a state is out of range");
  require(source.position >= 0 && source.position <= start && start - source.position <= kMaxPendingTokens &&
              (source.state >= 0 || !start),
          "the source state is too far from the span");
  require(target.position <= end && target.position >= end - kMaxPendingTokens &&
              target.position >= source.position + (target.state != source.state),
          "the target state is too far from the span's end");
  for (At snapshot : snapshots)
    require(snapshot.state < 0 || (snapshot.state < num_states && snapshot.position > source.position &&
                                   snapshot.position <= target.position),
            "a snapshot is out of range");
}

void Recurrence::check() const {
  bool scans = rule != Rule::kConvolution;
  size_t per_head = scans ? heads : 0;
  require(kernel_size > 0 && kernel_size <= kMaxKernelSize && heads > 0 && value_size > 0 && table >= 0 &&
              (scans ? key_size > 0 && first_head >= 0 && heads_per_key > 0 &&
                           (int64_t(first_head) + heads - 1) / heads_per_key < key_heads
                     : !key_size && !key_heads),
          "the recurrence's sizes are out of range");
  require(inputs[0].width == int64_t(key_heads) * key_size && inputs[1].width == inputs[0].width &&
              inputs[2].width == int64_t(heads) * value_size && output.width == inputs[2].width &&
              size_t(inputs[3].width) == per_head && inputs[4].width == (rule == Rule::kDelta ? heads : 0),
          "the recurrence doesn't fit its tensors");
  require(taps.size() == size_t(kernel_size) * channels() && (bias.empty() || bias.size() == size_t(channels())) &&
              log_rates.size() == per_head && step_biases.size() == per_head &&
              skips.size() == (rule == Rule::kMamba ? per_head : 0),
          "the recurrence doesn't fit its weights");
  require(offset <= state_stride && history_floats() + heads * head_floats() <= state_stride - offset,
          "the recurrence doesn't fit the states");
}

void Recurrence::run(Device& device, const Batch& batch) const {
  std::vector<Run> runs;
  int rows = 0;
  for (int row = 0; row < int(batch.rows.size());) {
    auto& plan = *reinterpret_cast<const StatePlan*>(batch.page_table(row, table));
    runs.push_back({plan, row, rows});
    row += plan.end - plan.start, rows += plan.end - plan.source.position;
  }
  int scans = rule == Rule::kConvolution ? 0 : heads, width = scans ? channels() + 2 * heads : 0;
  Step step = {*this, {device.shared.get<float>(rows * Tensor::stride_for(width)), width}};
  device.pool.run(rows, [&](int row, int) {
    const Run& run = *(std::ranges::upper_bound(runs, row, {}, &Run::first_mixed) - 1);
    step.prepare_row(run, run.plan.source.position + row - run.first_mixed);
  });
  // Neighbouring tasks take one head through each sequence, so that a long prompt is spread over the threads.
  int count = int(runs.size());
  device.pool.run(count * (scans + 1), [&](int task, int thread) {
    const Run& run = runs[task % count];
    int head = task / count;
    if (head == scans) return step.save_histories(run);
    float* spare = device.local[thread].get<float>(key_size * kSlabColumns);
    for (int column = 0; column < value_size; column += kSlabColumns)
      rule == Rule::kDelta ? step.scan<true>(run, head, column, spare) : step.scan<false>(run, head, column, spare);
  });
}

}  // namespace isoserve

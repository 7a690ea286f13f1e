// Recurrent layers: a causal convolution, and after it the gated delta rule or Mamba2's scan. Both are defined one
// token at a time on a float32 state, so no chunking changes a bit. backends/recurrent.py describes a state's
// layout, and the plan that tells each span which state to read and which ones to write.
#pragma once

#include "batch.h"
#include "device.h"

namespace isoserve {

// A state keeps the inputs of up to this many draft tokens, and applies them once they have been accepted.
constexpr int kMaxPendingTokens = 7;
constexpr int kMaxSnapshots = 4, kMaxKernelSize = 9;
// A head's state is cut into slabs of this many value columns, each of which fits the first-level cache.
constexpr int kSlabColumns = 32;

// The first entries of a sequence's state table.
struct StatePlan {
  // A state as it is after the first `position` tokens. A `state` of -1 is all zeros, or a write that isn't wanted.
  struct At {
    int32_t state, position;
  };

  int32_t start, end;
  At source, target, snapshots[kMaxSnapshots];

  void check(const Span& span, int num_states) const;
};

// One layer's recurrence over this rank's heads, which `Program` records.
struct Recurrence {
  enum class Rule { kConvolution, kDelta, kMamba };

  // All the states, the distance between two of them, and where this layer's part starts in each.
  float* states;
  size_t state_stride, offset;
  int table;

  Rule rule;
  int kernel_size, heads, value_size, key_heads, key_size;
  // Value head h reads key head (h + first_head) / heads_per_key.
  int first_head, heads_per_key;
  // The columns of this rank's heads: queries, keys and values, which are convolved, then steps and strengths.
  std::array<Tensor, 5> inputs;
  // The convolution's weights as [tap][channel], oldest tap first, and its bias or nothing.
  std::vector<float> taps, bias;
  // By head. Only Mamba has `skips`.
  std::vector<float> log_rates, step_biases, skips;
  float min_step, max_step;
  Tensor output;

  int channels() const { return 2 * key_heads * key_size + heads * value_size; }
  int history_width() const { return channels() + inputs[3].width + inputs[4].width; }
  size_t history_floats() const {
    return round_up(size_t(kernel_size - 1 + kMaxPendingTokens) * history_width(), kSlabColumns);
  }
  size_t head_floats() const { return size_t(key_size) * round_up(value_size, kSlabColumns); }

  void check() const;
  void run(Device& device, const Batch& batch) const;
};

}  // namespace isoserve

// Rotary positions and paged causal attention.
#pragma once

#include "attention_plan.h"
#include "cache.h"

namespace isoserve {

// Writes each row's cosines, then its sines.
void rotary_angles(Device& device, const Batch& batch, const std::vector<float>& frequencies, Tensor output);

// Rotates the queries and keys in `qkv`, stores the keys and values of every row, and then attends for
// the rows of the plan.
struct Attention {
  const Cache* cache;
  int layer, query_heads;
  float scale;
  Tensor qkv, angles, output;

  void run(Device& device, const Batch& batch, const AttentionPlan& plan) const;
};

}  // namespace isoserve

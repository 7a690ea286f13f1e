// Paged causal attention.
#pragma once

#include "attention_plan.h"
#include "cache.h"
#include "heads.h"

namespace isoserve {

// Stores the keys and values of every row, and then attends for the rows of the plan.
struct Attention {
  const Cache* cache;
  int layer;
  Heads heads;
  // A float8 cache holds keys and values over these scales. Otherwise they are 1.
  float scale, key_scale, value_scale;
  Tensor output;

  void run(Device& device, const Batch& batch, const AttentionPlan& plan) const;
};

}  // namespace isoserve

// Operations that take each row by itself, for the steps of a model that no matmul or attention can fuse.
#pragma once

#include "activation.h"
#include "norm.h"

namespace isoserve {

// output = residual + scale * (activation(gate) * input). The gate and the residual may be absent, and a gate of
// one column applies to the whole row.
struct Combine {
  Tensor input, gate;
  Activation activation;
  float scale;
  Tensor residual, output;

  void run(Device& device, int rows) const;
};

// Cuts each row into as many equal groups as there are norms, and applies each norm to its group.
struct Normalize {
  std::vector<Norm> norms;
  Tensor input, output;

  void run(Device& device, int rows) const;
};

// Replaces each logit with cap * tanh(logit / cap).
void soft_cap(float* logits, int count, float cap);

}  // namespace isoserve

// A mixture of experts. Each row goes through the few gated MLPs that its router's logits choose. The rows are
// grouped by expert, so each expert's weights are read once in a step.
#pragma once

#include "adapter.h"
#include "exchange.h"

namespace isoserve {

// How a router's logits choose and weigh `top` experts. It mirrors Python's Routing.
struct Routing {
  int top;
  // Scores are a softmax over the experts, or each one's sigmoid.
  bool sigmoid;
  // The bias, if any, affects which experts are chosen but not their weights.
  std::vector<float> bias;
  // Experts come only from the best `top_groups` groups. A group's score is the sum of its `group_top` best.
  int groups, top_groups, group_top;
  // Whether the chosen scores are divided by their sum, before the scale.
  bool normalize;
  float scale;
  // Empty, or a further factor for each expert's weight.
  std::vector<float> expert_scales;
};

// The operation that a Program records for a layer of experts.
// output = residual + the sum, by rising expert, of weight * down(gate_up(norm(input))). The residual may be absent.
struct Experts {
  std::vector<const Matrix*> gate_ups, downs;
  Routing routing;
  Tensor input, logits, output, residual;
  Norm norm;
  // This rank's `gate_ups` give the hidden columns from `first_hidden` on, and `gather` completes them. Its
  // `downs` give the columns of `output`. Either list is empty if this rank has no such columns.
  int hidden_width, first_hidden;
  Gather gather;

  void run(Device& device, int rows, const Adapter* const* adapters, const Matrix& next) const;
};

}  // namespace isoserve

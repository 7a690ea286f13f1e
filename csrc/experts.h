// A mixture of experts: each row goes through the few gated MLPs that its router's logits choose.
#pragma once

#include "adapter.h"
#include "exchange.h"

namespace isoserve {

struct Routing {
  int top;
  // Scores are a softmax over the experts, or each one's sigmoid.
  bool sigmoid;
  // Empty, or added to the scores for choosing only.
  std::vector<float> bias;
  // Only the best `top_groups` runs of experts are open. A run ranks by the sum of its `group_top` best.
  int groups, top_groups, group_top;
  // Whether the chosen scores are divided by their sum, before the scale.
  bool normalize;
  float scale;
};

// output = residual + the sum, in rising order, of weight * down(gate_up(norm(input))).
struct Experts {
  std::vector<const Matrix*> gate_ups, downs;
  Routing routing;
  Tensor input, logits, output, residual;
  Norm norm;
  // A rank's matrices give only some columns, or are absent: from `first_hidden` on, and those of `output`.
  int hidden_width, first_hidden;
  Gather gather;

  void run(Device& device, int rows, const Adapter* const* adapters, const Matrix& next) const;
};

}  // namespace isoserve

// An encoder's attention, in which each position sees the whole of its own input, and nothing is cached.
#pragma once

#include <span>

#include "heads.h"

namespace isoserve {

// Some queries of one input. The input's rows start at `first_row`.
struct QueryRun {
  int first_row, length, first, end;
};

// One layer's attention, which `Program` records. Every input of a step must be there whole.
struct EncoderAttention {
  Heads heads;
  float scale;
  // A position sees this many others on each side, or all of them for 0.
  int reach;
  // Empty, or for each head an odd number of biases for the scores, by the key's position less the query's. The
  // middle one is for 0, and the outer two also serve for greater distances.
  std::vector<float> biases;
  Tensor output;

  void run(Device& device, const Batch& batch) const;
  void run(Device& device, std::span<const QueryRun> runs) const;
};

}  // namespace isoserve

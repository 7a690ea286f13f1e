// The indexer of sparse attention (DeepSeek V3.2). It scores every earlier position with a few small heads, and
// attention then sees only the best ones.
#pragma once

#include "attention.h"

namespace isoserve {

// One layer's indexer, which `Program` records. A position's score is the sum, by rising head, of
// weight * max(0, query . key). Ties go to the lowest position.
struct Indexer {
  // Describes the queries, and the keys with their cache. That cache is whole on every rank. The output gets a bit
  // for each position, in words of 32.
  Attention scores;
  Tensor head_weights;
  int top;

  void run(Device& device, const Batch& batch) const;
};

}  // namespace isoserve

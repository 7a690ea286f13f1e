// The rows of one step.
#pragma once

#include <cstdint>
#include <vector>

namespace isoserve {

constexpr int kPageTokens = 16;
// Page p of a sequence belongs to stripe p mod 8.
constexpr int kStripes = 8;

struct Row {
  // The tokens and the page table of the row's sequence.
  const int32_t *tokens, *pages;
  int slot, position;
};

// Consecutive positions of one sequence. The last `wanted` of them need logits.
struct Span {
  int32_t slot, start, count, wanted;
};

struct Batch {
  std::vector<Row> rows;
  // Indices into rows.
  std::vector<int> wanted;
};

}  // namespace isoserve

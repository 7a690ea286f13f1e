// The rows of one step. A row is one token of one sequence.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace isoserve {

constexpr int kPageTokens = 16;
// Page p of a sequence belongs to stripe p mod 8. Attention sums each stripe by itself, so threads and ranks can
// divide the stripes without changing a bit.
constexpr int kStripes = 8;

// Returns whether these token ids or page numbers all lie in [0, limit).
inline bool all_below(int limit, const int32_t* first, const int32_t* end) {
  bool outside = false;
  for (; first != end; ++first) outside |= uint32_t(*first) >= uint32_t(limit);
  return !outside;
}

// The first position that the token at `position` attends to. A window of 0 means full attention.
inline int first_visible(int position, int window) { return window ? std::max(0, position + 1 - window) : 0; }

struct Adapter;

struct Row {
  // The tokens of the row's sequence, and the first of its page tables.
  const int32_t *tokens, *page_tables;
  int slot, position;
};

// Consecutive positions of one sequence. The last `num_logits_rows` of them need logits.
struct Span {
  int32_t slot, start, count, num_logits_rows;
  const Adapter* adapter;
};

// What images change for one row. It is all zeros for ordinary text. See `StepImages` in backends/images.py.
struct ImageRow {
  int32_t embedding, rope_shifts[3], ahead;
};

// A step's images. If there are any `rows`, there is one for each of the step's.
struct Images {
  std::span<const ImageRow> rows;
  const float* embeddings = nullptr;
  size_t num_embeddings = 0, width = 0;
};

// `Program::run` expands a step's spans into this, and every recorded operation reads it.
struct Batch {
  std::vector<Row> rows;
  // The indices of the rows whose logits are needed.
  std::vector<int> logits_rows;
  // Each row's LoRA adapter, and then each logits row's. Both lists are empty unless some row has an adapter.
  std::vector<const Adapter*> adapters[2];
  // The distance between two page tables of a sequence.
  size_t table_stride = 0;
  Images images;

  ImageRow image_row(int row) const { return images.rows.empty() ? ImageRow{} : images.rows[row]; }
  // The end of the positions that a row attends to. In some layers, an image's rows see the whole image.
  int visible(int row, bool sees_ahead) const {
    return rows[row].position + 1 + (sees_ahead ? image_row(row).ahead : 0);
  }

  // A sequence has several page tables if its model's layers differ in what they keep. Entries before a row's
  // window are stale: they may name pages that now belong to another sequence.
  const int32_t* page_table(int row, int table) const { return rows[row].page_tables + table * table_stride; }
  int count(bool logits_rows_only) const { return int(logits_rows_only ? logits_rows.size() : rows.size()); }
  const Adapter* const* adapters_of(bool logits_rows_only, int first = 0) const {
    return adapters[logits_rows_only].empty() ? nullptr : &adapters[logits_rows_only][first];
  }
};

}  // namespace isoserve

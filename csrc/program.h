// A recorded forward pass. Python's tracer records it once, by calling a method for each operation, and each step
// replays it in one call to `run`. Shapes are checked as operations are recorded, so a step checks only its spans.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>
#include <tuple>

#include "encoder_attention.h"
#include "experts.h"
#include "indexer.h"
#include "recurrence.h"
#include "rows.h"
#include "sampler.h"

namespace isoserve {

// Each sequence in the engine has a slot: its tokens, its page tables, and a sampler.
struct Slots {
  const int32_t *tokens, *page_tables;
  size_t max_tokens, num_tables, max_pages;
  std::vector<std::optional<Sampler>> samplers;
};

// An operation runs on all of a step's rows or, with `logits_rows_only`, on those that need logits.
class Program {
 public:
  Program(Device& device, int max_rows) : device_(device), max_rows_(positive(max_rows, "a program needs a row")) {}
  Program(const Program&) = delete;

  // Allocates a tensor that lives as long as the program.
  Tensor tensor(int width);
  // The table, if this rank has any of it, starts at token `first`. Other tokens give zeros. With a table of
  // `token_types`, a token's id is its word plus `vocabulary` times its type, and that type's row is added. The
  // rows of images take token 0.
  void embed(const Matrix* table, int first, int vocabulary, float scale, Tensor output,
             std::vector<float> token_types);
  void rope_cos_sin(std::vector<float> frequencies, float scale, Tensor output, std::vector<int> axes);
  // Gives the rows of images the columns of their embeddings that start at `first_column`. With `adds`, those are
  // added to what the rows have.
  void place_images(Tensor rows, int first_column, bool adds);
  void linear(const Matrix& matrix, Tensor input, Tensor output, Tensor residual, Norm norm, bool logits_rows_only);
  // Cuts both tensors into a slice for each matrix, which reads the start of its own.
  void per_head(std::vector<const Matrix*> matrices, Tensor input, Tensor output, bool logits_rows_only);
  void add_normed(Tensor input, Tensor output, Tensor residual, Norm norm, bool logits_rows_only);
  void combine(Combine op, bool logits_rows_only);
  void normalize(Normalize op, bool logits_rows_only);
  // Gives each row the row `position / period` of a table, or the last one for a later position.
  void embed_positions(std::vector<float> table, int period, Tensor output);
  void experts(Experts op, bool logits_rows_only);
  void attention(Attention op, int window, bool logits_rows_only);
  void encoder_attention(EncoderAttention op);
  void indexer(Indexer op);
  void recurrence(Recurrence op, int num_states);
  void join_pieces(JoinPieces op, bool logits_rows_only);
  void collective(Exchange& exchange, Collective collective, Tensor from, Tensor to, bool logits_rows_only);
  void select_logits_rows(Tensor input, Tensor output);
  // Computes logits for a few rows at a time, and samples from them. A rank that doesn't choose tokens only
  // sends its columns of the logits. A `logit_cap` other than 0 bounds them softly.
  void sample(const Matrix* head, int first, Tensor input, Norm norm, Gather gather, bool chooses, float logit_cap);
  // Ends the pass without sampling. After each step, `result` has a row of this tensor for each logits row.
  void return_rows(Tensor rows);
  std::pair<Tensor, int> result() const { return {result_, result_.data ? batch_.count(true) : 0}; }

  // Runs one step, and returns a choice for each logits row.
  const std::vector<Choice>& run(const Slots& slots, std::span<const Span> spans, Images images = {});

 private:
  Tensor allocate(int rows, int width);
  // Returns the tensor that a view is part of.
  const Tensor& whole(Tensor view) const;
  // Refuses another program's tensors, which may be shorter or gone.
  void check_own(std::initializer_list<Tensor> tensors) const;
  // Checks an output that is written in whole vectors, which must not reach the columns of another view.
  void check_padded(Tensor output) const;
  // Records that an operation starts with this matrix. Returns a slot that will point to the next operation's
  // matrix, for prefetching.
  const Matrix*& prefetch_slot(const Matrix& matrix);
  void expand(std::span<const Span> spans);
  void check_images(std::span<const Span> spans) const;

  Device& device_;
  int max_rows_, pages_ = std::numeric_limits<int>::max(), vocabulary_ = 0;
  bool chooses_ = false, takes_whole_inputs_ = false;
  // The columns that an image's embeddings must have.
  size_t image_width_ = 0;
  Tensor result_;
  std::deque<Mapping> buffers_;
  std::vector<Tensor> tensors_;
  const Matrix* first_ = nullptr;
  std::deque<const Matrix*> upcoming_;
  // Layers share attention plans. The key is whether a plan is for logits rows, and its query heads, KV
  // heads, page table, window and `sees_ahead`.
  std::map<std::tuple<bool, int, int, int, int, bool>, AttentionPlan> plans_;
  // Each page table that a layer reads, with that layer's window.
  std::set<std::pair<int, int>> tables_;
  // The table that holds each sequence's `StatePlan`, if the model has recurrent layers.
  int state_table_ = -1, num_states_ = 0;
  // The positions that the masks of sparse attention have room for.
  int64_t max_length_ = std::numeric_limits<int>::max();
  std::vector<std::function<void()>> operations_;

  const Slots* slots_ = nullptr;
  Batch batch_;
  std::vector<Choice> choices_;
};

}  // namespace isoserve

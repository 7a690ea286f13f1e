// Each recording method checks its arguments and appends a closure. `run` expands a step's spans into rows, and
// calls the closures in order.
#include "program.h"

namespace isoserve {
namespace {

// This many rows of logits keep the head's matmul compute-bound, and take 33 MB for a vocabulary of 128,000.
constexpr int kLogitRows = 64;

void check(const Matrix& matrix, Tensor input, Tensor output, const Norm& norm) {
  require(input.width == matrix.inputs && output.width == matrix.outputs && (!norm.width || norm.width == input.width),
          "the matrix doesn't fit its tensors");
}

}  // namespace

Tensor Program::allocate(int rows, int width) {
  size_t row_bytes = Tensor::stride_for(width) * sizeof(float);
  // A view that starts within a group may be read past its row. No model's is, so the sanitizer may forbid it.
  Mapping& buffer = buffers_.emplace_back(rows * row_bytes + kGroup * sizeof(float));
  for (int row = 1; kFences && row <= rows; ++row)
    buffer.fence(row * row_bytes - kLineBytes, kLineBytes + (row == rows ? kGroup * sizeof(float) : 0));
  return {buffer.data<float>(), width};
}

Tensor Program::tensor(int width) {
  require(width >= 0 && width <= kWidest, "the width is out of range");
  return tensors_.emplace_back(allocate(max_rows_, width));
}

const Tensor& Program::whole(Tensor view) const {
  auto found = std::ranges::find_if(tensors_, [&](Tensor own) {
    return view.stride == own.stride && view.data >= own.data && view.data + view.width <= own.data + own.width;
  });
  require(found != tensors_.end(), "a tensor is not this program's");
  return *found;
}

void Program::check_own(std::initializer_list<Tensor> tensors) const {
  for (Tensor tensor : tensors)
    if (tensor.data) whole(tensor);
}

void Program::check_padded(Tensor output) const {
  if (!output.width) return;
  const Tensor& all = whole(output);
  auto first = output.data - all.data, end = first + output.width;
  require(first % kGroup == 0 && (end % kGroup == 0 || end == all.width), "the output is not whole groups of columns");
}

void Program::embed(const Matrix* table, int first, int vocabulary, float scale, Tensor output,
                    std::vector<float> token_types) {
  require(!table || (!table->gated() && table->order.empty() && table->inputs == output.width),
          "the table doesn't fit its output");
  require(!table || table->format != Format::kHadamard, "an embedding table can't be in the hadamard format");
  require(vocabulary > 0 && vocabulary <= kWidest && (!vocabulary_ || vocabulary == vocabulary_),
          "the vocabulary is out of range, or differs from the last");
  require(first >= 0 && (table ? table->outputs : 0) <= vocabulary - first, "the table doesn't fit the vocabulary");
  check_padded(output);
  size_t num_types = std::max<size_t>(1, token_types.size() / std::max(1, output.width));
  require(token_types.empty() || (token_types.size() == num_types * output.width && num_types * vocabulary <= kWidest),
          "the token types don't fit their output");
  vocabulary_ = int(vocabulary * num_types);
  operations_.push_back([=, this] {
    device_.pool.run(int(batch_.rows.size()), [&](int r, int) {
      float* out = output.row(r);
      int token = batch_.image_row(r).embedding ? 0 : batch_.rows[r].tokens[batch_.rows[r].position];
      int index = token % vocabulary - first;
      if (!table || index < 0 || index >= table->outputs) return void(std::fill_n(out, output.width, 0.0f));
      copy_output(*table, index, out);
      for (int k = 0; scale != 1 && k < output.width; ++k) out[k] *= scale;
      for (int k = 0; !token_types.empty() && k < output.width; ++k)
        out[k] += token_types[size_t(token / vocabulary) * output.width + k];
    });
  });
}

void Program::rope_cos_sin(std::vector<float> frequencies, float scale, Tensor output, std::vector<int> axes) {
  check_own({output});
  require((axes.empty() || axes.size() == frequencies.size()) && all_below(3, axes.data(), axes.data() + axes.size()),
          "the axes don't fit the frequencies");
  require(size_t(output.width) == 2 * frequencies.size(), "the frequencies don't fit their output");
  operations_.push_back([=, this] { compute_rope_cos_sin(device_, batch_, frequencies, axes, scale, output); });
}

void Program::place_images(Tensor rows, int first_column, bool adds) {
  check_own({rows});
  require(first_column >= 0, "the column is out of range");
  image_width_ = std::max(image_width_, size_t(first_column) + rows.width);
  operations_.push_back([=, this] {
    const Images& images = batch_.images;
    for (int r = 0; r < int(images.rows.size()); ++r) {
      if (!images.rows[r].embedding) continue;
      const float* own = images.embeddings + (images.rows[r].embedding - 1) * images.width + first_column;
      float* out = rows.row(r);
      for (int k = 0; k < rows.width; ++k) out[k] = adds ? out[k] + own[k] : own[k];
    }
  });
}

const Matrix*& Program::prefetch_slot(const Matrix& matrix) {
  (upcoming_.empty() ? first_ : upcoming_.back()) = &matrix;
  return upcoming_.emplace_back(first_);
}

void Program::linear(const Matrix& matrix, Tensor input, Tensor output, Tensor residual, Norm norm,
                     bool logits_rows_only) {
  check_own({input, output, residual});
  check(matrix, input, output, norm);
  require(!residual.data || residual.width == output.width, "the residual doesn't fit");
  operations_.push_back([=, this, &matrix, &next = prefetch_slot(matrix)] {
    Matmul op = {&matrix, batch_.count(logits_rows_only),      input, output, residual, &norm,
                 nullptr, batch_.adapters_of(logits_rows_only)};
    run_adapted_matmuls(device_, {&op, 1}, *next);
  });
}

void Program::per_head(std::vector<const Matrix*> matrices, Tensor input, Tensor output, bool logits_rows_only) {
  check_own({input, output});
  int count = int(matrices.size());
  require(count > 0 && input.width % count == 0 && output.width % count == 0, "the heads don't divide their tensors");
  std::vector<Matmul> matmuls;
  for (const Matrix* matrix : matrices) {
    require(matrix->inputs <= input.width / count && matrix->outputs == output.width / count,
            "the heads don't fit their tensors");
    int head = int(matmuls.size());
    matmuls.push_back({matrix, 0, input.columns(head * (input.width / count), matrix->inputs),
                       output.columns(head * matrix->outputs, matrix->outputs)});
  }
  operations_.push_back([=, this, &next = prefetch_slot(*matrices[0])]() mutable {
    for (Matmul& op : matmuls)
      op.rows = batch_.count(logits_rows_only), op.adapters = batch_.adapters_of(logits_rows_only),
      op.additions = nullptr;
    run_adapted_matmuls(device_, matmuls, *next);
  });
}

void Program::add_normed(Tensor input, Tensor output, Tensor residual, Norm norm, bool logits_rows_only) {
  check_own({input, residual}), check_padded(output);
  require(input.width == norm.width && output.width == norm.width && residual.width == norm.width,
          "the tensors differ in width");
  operations_.push_back([=, this] {
    device_.pool.run(batch_.count(logits_rows_only), [&](int r, int) {
      float* out = output.row(r);
      norm.apply(input.row(r), norm.width, out);
      for (int k = 0; k < norm.width; k += kLanes) store(out + k, load<F>(out + k) + load<F>(residual.row(r) + k));
    });
  });
}

void Program::combine(Combine op, bool logits_rows_only) {
  check_own({op.input, op.gate, op.residual, op.output});
  int width = op.output.width;
  require(op.input.width == width && (!op.gate.data || op.gate.width == width || op.gate.width == 1) &&
              (!op.residual.data || op.residual.width == width),
          "the tensors differ in width");
  operations_.push_back([=, this] { op.run(device_, batch_.count(logits_rows_only)); });
}

void Program::normalize(Normalize op, bool logits_rows_only) {
  check_own({op.input, op.output});
  auto fits = [&](const Norm& norm) { return norm.width && norm.width * op.norms.size() == size_t(op.input.width); };
  require(!op.norms.empty() && std::ranges::all_of(op.norms, fits) && op.output.width == op.input.width,
          "the norms don't fit their tensors");
  operations_.push_back([=, this] { op.run(device_, batch_.count(logits_rows_only)); });
}

void Program::embed_positions(std::vector<float> table, int period, Tensor output) {
  check_own({output});
  require(period > 0 && output.width && !table.empty() && table.size() % output.width == 0,
          "the table doesn't fit its output");
  operations_.push_back([=, this] {
    for (size_t r = 0; r < batch_.rows.size(); ++r) {
      size_t first = std::min(size_t(batch_.rows[r].position / period) * output.width, table.size() - output.width);
      std::copy_n(&table[first], output.width, output.row(r));
    }
  });
}

void Program::experts(Experts op, bool logits_rows_only) {
  check_own({op.input, op.logits, op.output, op.residual}), check_padded(op.output);
  const Routing& routing = op.routing;
  int count = op.logits.width;
  require((op.gate_ups.empty() || int(op.gate_ups.size()) == count) &&
              int(op.downs.size()) == (op.output.width ? count : 0) &&
              (routing.bias.empty() || int(routing.bias.size()) == count) &&
              (routing.expert_scales.empty() || int(routing.expert_scales.size()) == count) &&
              (!op.residual.data || op.residual.width == op.output.width),
          "the experts don't fit their tensors");
  require(routing.groups > 0 && count % routing.groups == 0 && routing.top_groups > 0 &&
              routing.top_groups <= routing.groups && routing.top > 0 &&
              routing.top <= count / routing.groups * routing.top_groups && routing.group_top > 0 &&
              routing.group_top <= count / routing.groups,
          "the routing doesn't fit the experts");
  require(op.hidden_width > 0 && op.hidden_width <= kWidest && op.first_hidden >= 0 &&
              (op.gather.exchange || !op.gate_ups.empty()),
          "the experts' hidden columns are out of range, or nothing gives them");
  for (const Matrix* matrix : op.gate_ups) {
    check(*matrix, op.input, {nullptr, matrix->outputs}, op.norm);
    require(matrix->outputs <= op.hidden_width - op.first_hidden &&
                (op.gather.exchange || matrix->outputs == op.hidden_width),
            "an expert doesn't fit its hidden columns");
  }
  for (const Matrix* matrix : op.downs) check(*matrix, {nullptr, op.hidden_width}, op.output, kNoNorm);
  if (op.gather.exchange) op.gather.exchange->check(op.gather.collective, op.hidden_width, op.hidden_width);
  // Which experts will run is unknown until the step, so they share the prefetch slot of their router.
  require(!upcoming_.empty(), "the experts have no router");
  operations_.push_back([=, this, &next = upcoming_.back()] {
    op.run(device_, batch_.count(logits_rows_only), batch_.adapters_of(logits_rows_only), *next);
  });
}

void Program::attention(Attention op, int window, bool logits_rows_only) {
  const Cache& cache = *op.cache;
  const Heads& heads = op.heads;
  check_own({heads.queries, heads.keys, heads.values, heads.absorbed, heads.cos_sin, op.output, op.mask});
  int64_t size = cache.head_size, plain = cache.latent;
  auto fits_head = [&](const Norm& norm) { return !norm.width || norm.width == size; };
  bool stores = heads.keys.data;
  bool fits = plain ? stores && heads.absorbed.width == heads.count * plain && heads.cos_sin.width == size - plain &&
                          heads.queries.width >= heads.count * (size - plain) && heads.key_norm.width == plain
                    : !heads.absorbed.data && heads.queries.width == heads.count * size &&
                          heads.values.width == heads.keys.width && fits_head(heads.query_norm) &&
                          fits_head(heads.key_norm) && heads.cos_sin.width <= size && heads.cos_sin.width % 2 == 0;
  require(fits && op.table >= 0 && op.layer >= 0 && op.layer < cache.layers && window >= 0 && heads.count > 0 &&
              heads.count % cache.heads == 0 && heads.keys.width == (stores ? cache.heads * size : 0) &&
              (!heads.selected || (logits_rows_only && !stores)) &&
              (op.sinks.empty() || int(op.sinks.size()) == heads.count) &&
              op.output.width == int64_t(heads.count) * (cache.parts > 1 ? piece_width(cache) : cache.value_size()),
          "the cache doesn't fit its tensors");
  if (op.mask.data) max_length_ = std::min(max_length_, 32 * int64_t(op.mask.width));
  pages_ = std::min(pages_, cache.pages);
  tables_.emplace(op.table, window);
  operations_.push_back(
      [this, op, &plan = plans_[{logits_rows_only, heads.count, cache.heads, op.table, window, op.sees_ahead}]] {
        op.run(device_, batch_, plan);
      });
}

void Program::encoder_attention(EncoderAttention op) {
  const Heads& heads = op.heads;
  check_own({heads.queries, heads.keys, heads.values, heads.cos_sin, op.output});
  int width = op.output.width;
  require(heads.count > 0 && width > 0 && width % heads.count == 0 && heads.queries.width == width &&
              heads.keys.width == width && heads.values.width == width && heads.cos_sin.width % 2 == 0 &&
              heads.cos_sin.width <= width / heads.count && op.reach >= 0 && op.reach <= kWidest &&
              (op.biases.empty() || op.biases.size() % (2 * size_t(heads.count)) == size_t(heads.count)),
          "the encoder's attention doesn't fit its tensors");
  takes_whole_inputs_ = true;
  operations_.push_back([=, this] { op.run(device_, batch_); });
}

void Program::return_rows(Tensor rows) { check_own({rows}), result_ = rows; }

void Program::indexer(Indexer op) {
  const Attention& scores = op.scores;
  const Cache& cache = *scores.cache;
  const Heads& heads = scores.heads;
  check_own({heads.queries, heads.keys, heads.cos_sin, op.head_weights, scores.output});
  int64_t size = cache.head_size;
  require(cache.latent == size && cache.parts == 1 && cache.dtype != Dtype::kFloat8 && scores.table >= 0 &&
              scores.layer >= 0 && scores.layer < cache.layers && heads.count > 0 && op.top > 0 &&
              heads.queries.width == heads.count * size && heads.keys.width == size && !heads.query_norm.width &&
              heads.key_norm.width == size && heads.cos_sin.width <= size && heads.cos_sin.width % 2 == 0 &&
              op.head_weights.width == heads.count,
          "the indexer doesn't fit its tensors");
  max_length_ = std::min(max_length_, 32 * int64_t(scores.output.width));
  pages_ = std::min(pages_, cache.pages);
  tables_.emplace(scores.table, 0);
  operations_.push_back([=, this] { op.run(device_, batch_); });
}

void Program::recurrence(Recurrence op, int num_states) {
  for (Tensor input : op.inputs) check_own({input});
  check_own({op.output}), op.check();
  require(state_table_ < 0 || (state_table_ == op.table && num_states_ == num_states),
          "the layers differ in their states");
  state_table_ = op.table, num_states_ = num_states;
  operations_.push_back([=, this] { op.run(device_, batch_); });
}

void Program::join_pieces(JoinPieces op, bool logits_rows_only) {
  check_own({op.pieces, op.output});
  int64_t size = op.cache->value_size();
  require(op.window >= 0 && op.output.width % size == 0 &&
              (op.sinks.empty() || int64_t(op.sinks.size()) == op.output.width / size) &&
              op.pieces.width == op.output.width / size * op.cache->parts * piece_width(*op.cache),
          "the pieces don't fit their output");
  operations_.push_back([=, this] { op.run(device_, batch_, logits_rows_only); });
}

void Program::collective(Exchange& exchange, Collective collective, Tensor from, Tensor to, bool logits_rows_only) {
  check_own({from, to});
  exchange.check(collective, from.width, to.width);
  operations_.push_back([=, this, &exchange] { exchange.run(collective, from, to, batch_.count(logits_rows_only)); });
}

void Program::select_logits_rows(Tensor input, Tensor output) {
  check_own({input, output});
  require(input.width == output.width, "the tensors differ in width");
  operations_.push_back([=, this] {
    for (size_t i = 0; i < batch_.logits_rows.size(); ++i)
      std::copy_n(input.row(batch_.logits_rows[i]), input.width, output.row(i));
  });
}

void Program::sample(const Matrix* head, int first_token, Tensor input, Norm norm, Gather gather, bool chooses,
                     float logit_cap) {
  check_own({input});
  int vocabulary = vocabulary_, outputs = head ? head->outputs : 0;
  require(vocabulary && first_token >= 0 && outputs <= vocabulary - first_token &&
              (gather.exchange || outputs == vocabulary),
          "the head doesn't fit the embedding's vocabulary");
  Tensor logits = allocate(kLogitRows, vocabulary), own = logits.columns(first_token, outputs);
  if (head) check(*head, input, own, norm);
  if (gather.exchange) gather.exchange->check(gather.collective, vocabulary, vocabulary);
  chooses_ |= chooses;
  operations_.push_back([=, this, next = head ? &prefetch_slot(*head) : nullptr] {
    int rows = int(batch_.logits_rows.size()), slices = ceil_div(rows, kLogitRows);
    choices_.resize(chooses ? rows : 0);
    for (int slice = 0; slice < slices; ++slice) {
      int first = part_start(rows, slice, slices), count = part_start(rows, slice + 1, slices) - first;
      Matmul op = {head, count, input.from_row(first), own, {}, &norm, nullptr, batch_.adapters_of(true, first)};
      if (head) run_adapted_matmuls(device_, {&op, 1}, **next);
      gather.run(logits, count);
      if (!chooses) continue;
      device_.pool.run(count, [&](int r, int thread) {
        const Row& row = batch_.rows[batch_.logits_rows[first + r]];
        if (logit_cap) soft_cap(logits.row(r), vocabulary, logit_cap);
        choices_[first + r] = slots_->samplers[row.slot]->choose(logits.row(r), vocabulary, row, device_.local[thread]);
      });
    }
  });
}

void Program::expand(std::span<const Span> spans) {
  batch_.rows.clear(), batch_.logits_rows.clear();
  for (auto& adapters : batch_.adapters) adapters.clear();
  batch_.table_stride = slots_->max_pages;
  bool adapted = std::ranges::any_of(spans, &Span::adapter);
  for (const Span& span : spans) {
    auto [slot, start, count, num_logits_rows, adapter] = span;
    require(size_t(slot) < slots_->samplers.size() && slots_->samplers[slot], "the slot is empty");
    require(start >= 0 && count > 0 && num_logits_rows >= 0 && num_logits_rows <= count &&
                size_t(start) + count <= std::min(slots_->max_tokens, slots_->max_pages * kPageTokens) &&
                int64_t(start) + count <= max_length_ && batch_.rows.size() + count <= size_t(max_rows_),
            "the span doesn't fit");
    require(!start || !takes_whole_inputs_, "an encoder's input must be whole");
    const int32_t *tokens = slots_->tokens + slot * slots_->max_tokens,
                  *page_tables = slots_->page_tables + slot * slots_->num_tables * slots_->max_pages;
    require(all_below(vocabulary_, tokens + start, tokens + start + count), "a token is out of range");
    for (auto [table, window] : tables_) {
      require(size_t(table) < slots_->num_tables, "a page table is out of range");
      const int32_t* pages = page_tables + table * slots_->max_pages;
      require(all_below(pages_, pages + first_visible(start, window) / kPageTokens,
                        pages + ceil_div(start + count, kPageTokens)),
              "a page is out of range");
    }
    if (state_table_ >= 0) {
      require(size_t(state_table_) < slots_->num_tables && slots_->max_pages * sizeof(int32_t) >= sizeof(StatePlan),
              "the state table is out of range");
      reinterpret_cast<const StatePlan*>(page_tables + state_table_ * slots_->max_pages)->check(span, num_states_);
    }
    if (num_logits_rows && chooses_) slots_->samplers[slot]->check_ids(vocabulary_, tokens, start + count);
    for (int i = 0; i < count; ++i) {
      if (i >= count - num_logits_rows) batch_.logits_rows.push_back(int(batch_.rows.size()));
      batch_.rows.push_back({tokens, page_tables, slot, start + i});
    }
    for (int logits_rows_only = 0; adapted && logits_rows_only < 2; ++logits_rows_only)
      batch_.adapters[logits_rows_only].resize(batch_.count(logits_rows_only), adapter);
  }
}

void Program::check_images(std::span<const Span> spans) const {
  const Images& images = batch_.images;
  if (images.rows.empty()) return;
  require(images.rows.size() == batch_.rows.size() && (!images.num_embeddings || images.width >= image_width_),
          "the images don't fit the step");
  const ImageRow* row = images.rows.data();
  for (const Span& span : spans) {
    // No row sees past its span, or less far than the row before it.
    for (int later = span.count - 1, least_ahead = 0; later >= 0; --later, ++row) {
      require(
          size_t(row->embedding) <= images.num_embeddings && row->ahead >= least_ahead && row->ahead <= later &&
              std::ranges::all_of(row->rope_shifts, [](int shift) { return shift >= -kWidest && shift <= kWidest; }),
          "an image's row is out of range");
      least_ahead = std::max(0, row->ahead - 1);
    }
  }
}

const std::vector<Choice>& Program::run(const Slots& slots, std::span<const Span> spans, Images images) {
  FloatMode mode;
  slots_ = &slots;
  batch_.images = images;
  expand(spans), check_images(spans);
  for (auto& [key, plan] : plans_) {
    auto [logits_rows_only, query_heads, kv_heads, table, window, sees_ahead] = key;
    plan.build(batch_, logits_rows_only, query_heads / kv_heads, table, window, sees_ahead,
               ceil_div(device_.pool.threads(), kv_heads * kStripes));
  }
  for (auto& operation : operations_) operation();
  return choices_;
}

}  // namespace isoserve

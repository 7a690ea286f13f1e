#include "program.h"

#include <stdexcept>

namespace isoserve {
namespace {

// Enough rows to be bound by arithmetic, and only 33 MB for a vocabulary of 128,000.
constexpr int kLogitRows = 64;

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace

Tensor Program::tensor(int width) {
  return {buffers_.emplace_back(max_rows_ * Tensor::stride(width) * sizeof(float)).data<float>(), width};
}

void Program::embed(const Matrix& table, Tensor output) {
  require(!table.gated && table.inputs == output.width, "the table doesn't fit its output");
  vocabulary_ = table.outputs;
  operations_.push_back([=, this, &table] {
    device_.pool.run(int(batch_.rows.size()), [&](int r, int) {
      copy_output(table, batch_.rows[r].tokens[batch_.rows[r].position], output.row(r));
    });
  });
}

void Program::angles(std::vector<float> frequencies, Tensor output) {
  require(output.width == 2 * int(frequencies.size()), "the frequencies don't fit their output");
  operations_.push_back([=, this] { rotary_angles(device_, batch_, frequencies, output); });
}

Linear& Program::add_linear(Linear op) {
  require(op.input.width == op.matrix->inputs && op.output.width == op.matrix->outputs &&
              (!op.residual.data || op.residual.width == op.output.width) &&
              (op.norm.empty() || int(op.norm.size()) == op.input.width),
          "the matrix doesn't fit its tensors");
  op.norm.resize(round_up(op.norm.size(), kGroup));
  if (!linears_.empty()) linears_.back().next = op.matrix;
  op.next = linears_.empty() ? op.matrix : linears_.front().matrix;
  return linears_.emplace_back(std::move(op));
}

void Program::linear(Linear op, bool wanted) {
  operations_.push_back([this, wanted, &op = add_linear(std::move(op))] {
    op.run(device_, int(wanted ? batch_.wanted.size() : batch_.rows.size()));
  });
}

void Program::attention(Attention op, bool wanted) {
  const Cache& cache = *op.cache;
  require(op.layer >= 0 && op.layer < cache.layers && op.query_heads % cache.heads == 0 &&
              op.qkv.width == (op.query_heads + 2 * cache.heads) * cache.head_size &&
              op.angles.width == cache.head_size && op.output.width == op.query_heads * cache.head_size,
          "the cache doesn't fit its tensors");
  pages_ = std::min(pages_, cache.pages);
  operations_.push_back(
      [this, op, &plan = plans_[{wanted, op.query_heads, cache.heads}]] { op.run(device_, batch_, plan); });
}

void Program::select_wanted(Tensor input, Tensor output) {
  require(input.width == output.width, "the tensors differ in width");
  operations_.push_back([=, this] {
    for (size_t i = 0; i < batch_.wanted.size(); ++i)
      std::copy_n(input.row(batch_.wanted[i]), input.width, output.row(i));
  });
}

void Program::sample(Linear head) {
  int vocabulary = head.matrix->outputs;
  head.output = {buffers_.emplace_back(kLogitRows * Tensor::stride(vocabulary) * sizeof(float)).data<float>(),
                 vocabulary};
  Tensor input = head.input;
  operations_.push_back([=, this, &head = add_linear(std::move(head))] {
    int rows = int(batch_.wanted.size()), slices = ceil_div(rows, kLogitRows);
    choices_.resize(rows);
    for (int slice = 0; slice < slices; ++slice) {
      int first = part_start(rows, slice, slices), count = part_start(rows, slice + 1, slices) - first;
      head.input.data = input.row(first);
      head.run(device_, count);
      device_.pool.run(count, [&](int r, int thread) {
        const Row& row = batch_.rows[batch_.wanted[first + r]];
        choices_[first + r] =
            slots_->samplers[row.slot]->choose(head.output.row(r), vocabulary, row, device_.local[thread]);
      });
    }
  });
}

void Program::expand(std::span<const Span> spans) {
  batch_.rows.clear(), batch_.wanted.clear();
  for (auto [slot, start, count, wanted] : spans) {
    require(size_t(slot) < slots_->samplers.size() && slots_->samplers[slot], "the slot is empty");
    require(start >= 0 && count > 0 &&
                size_t(start) + count <= std::min(slots_->max_tokens, slots_->max_pages * kPageTokens) &&
                batch_.rows.size() + count <= size_t(max_rows_),
            "the span doesn't fit");
    const int32_t *tokens = slots_->tokens + slot * slots_->max_tokens,
                  *pages = slots_->pages + slot * slots_->max_pages;
    auto below = [](uint32_t limit) { return [=](uint32_t value) { return value < limit; }; };
    require(std::all_of(tokens + start, tokens + start + count, below(vocabulary_)), "a token is out of range");
    require(std::all_of(pages, pages + ceil_div(start + count, kPageTokens), below(pages_)), "a page is out of range");
    for (int i = 0; i < count; ++i) {
      if (i >= count - wanted) batch_.wanted.push_back(int(batch_.rows.size()));
      batch_.rows.push_back({tokens, pages, slot, start + i});
    }
  }
}

const std::vector<Choice>& Program::run(const Slots& slots, std::span<const Span> spans) {
  FloatMode mode;
  slots_ = &slots;
  expand(spans);
  for (auto& [key, plan] : plans_) {
    auto [wanted, query_heads, kv_heads] = key;
    plan.build(batch_, wanted, query_heads / kv_heads, ceil_div(device_.pool.threads(), kv_heads * kStripes));
  }
  for (auto& operation : operations_) operation();
  return choices_;
}

}  // namespace isoserve

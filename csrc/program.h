// A recorded forward pass. Python records it once, and each step replays it in one call.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <tuple>

#include "attention.h"
#include "linear.h"
#include "sampler.h"

namespace isoserve {

// Each sequence in the engine has a slot: a row of both tables, and a sampler.
struct Slots {
  const int32_t *tokens, *pages;
  size_t max_tokens, max_pages;
  std::vector<std::optional<Sampler>> samplers;
};

// An operation runs on all of a step's rows or, with `wanted`, on those that need logits.
class Program {
 public:
  Program(Device& device, int max_rows) : device_(device), max_rows_(max_rows) {}
  Program(const Program&) = delete;

  Tensor tensor(int width);
  void embed(const Matrix& table, Tensor output);
  void angles(std::vector<float> frequencies, Tensor output);
  void linear(Linear op, bool wanted);
  void attention(Attention op, bool wanted);
  void select_wanted(Tensor input, Tensor output);
  // `head` has no output: logits exist only for a slice of the rows at a time.
  void sample(Linear head);

  // One choice for each wanted row.
  const std::vector<Choice>& run(const Slots& slots, std::span<const Span> spans);

 private:
  Linear& add_linear(Linear op);
  void expand(std::span<const Span> spans);

  Device& device_;
  int max_rows_, pages_ = std::numeric_limits<int>::max(), vocabulary_ = 0;
  std::deque<Mapping> buffers_;
  std::deque<Linear> linears_;
  // By whether they are for wanted rows, and by query heads and KV heads.
  std::map<std::tuple<bool, int, int>, AttentionPlan> plans_;
  std::vector<std::function<void()>> operations_;

  const Slots* slots_ = nullptr;
  Batch batch_;
  std::vector<Choice> choices_;
};

}  // namespace isoserve

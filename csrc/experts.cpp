// Routes each row, groups the rows by expert, runs the experts' matmuls, and adds up each row's weighted results.
#include "experts.h"

#include <numeric>

namespace isoserve {
namespace {

// One of the experts that a row goes to.
struct Assignment {
  int expert;
  float weight;
  // The row's index once all rows are grouped by expert.
  int place;
};

void score(const float* logits, int count, bool sigmoid, float* scores) {
  int padded = round_up(count, kSumLanes);
  std::fill(std::copy_n(logits, count, scores), scores + padded, -kInfinity);
  if (sigmoid) {
    for (int i = 0; i < padded; i += kLanes) store(scores + i, 1 / inverse_sigmoid(load<F>(scores + i)));
    return;
  }
  float peak = *std::max_element(scores, scores + count);
  RowSum sum;
  for (int i = 0; i < padded; i += kLanes) {
    F weights = exp(load<F>(scores + i) - peak);
    store(scores + i, weights), sum.part[i / kLanes % kSumVectors] += weights;
  }
  float total = sum.total();
  for (int i = 0; i < padded; i += kLanes) store(scores + i, load<F>(scores + i) / total);
}

// Removes the candidate with the highest value and returns it. Ties go to the lowest.
int take_best(const float* values, int* candidates, int& count) {
  int* best = std::max_element(candidates, candidates + count, [&](int a, int b) { return values[a] < values[b]; });
  int index = *best;
  std::copy(best + 1, candidates + count--, best);
  return index;
}

void route(const Routing& routing, const float* logits, int experts, Assignment* assignments, Scratch& scratch) {
  int padded = round_up(experts, kSumLanes), size = experts / routing.groups, count = experts;
  float *scores = scratch.get<float>(5 * padded), *biased = scores + padded, *ranks = biased + padded;
  int *candidates = reinterpret_cast<int*>(ranks + padded), *groups = candidates + padded;
  score(logits, experts, routing.sigmoid, scores);
  for (int i = 0; i < experts; ++i) biased[i] = routing.bias.empty() ? scores[i] : scores[i] + routing.bias[i];
  std::iota(candidates, candidates + experts, 0);
  if (routing.top_groups < routing.groups) {
    for (int group = 0; group < routing.groups; ++group) {
      ranks[group] = 0, groups[group] = group;
      for (int left = size; left > size - routing.group_top;)
        ranks[group] += biased[take_best(biased, candidates + group * size, left)];
    }
    int closed = routing.groups;
    while (closed > routing.groups - routing.top_groups) take_best(ranks, groups, closed);
    count = 0;
    for (int i = 0; i < experts; ++i)
      if (!std::binary_search(groups, groups + closed, i / size)) candidates[count++] = i;
  }
  for (int i = 0; i < routing.top; ++i) assignments[i].expert = take_best(biased, candidates, count);
  std::ranges::sort(assignments, assignments + routing.top, {}, &Assignment::expert);
  float sum = 0;
  for (int i = 0; i < routing.top; ++i) sum += scores[assignments[i].expert];
  for (int i = 0; i < routing.top; ++i)
    assignments[i].weight = scores[assignments[i].expert] / (routing.normalize ? sum + 1e-20f : 1) * routing.scale;
  for (int i = 0; !routing.expert_scales.empty() && i < routing.top; ++i)
    assignments[i].weight *= routing.expert_scales[assignments[i].expert];
}

}  // namespace

void Experts::run(Device& device, int rows, const Adapter* const* adapters, const Matrix& next) const {
  if (!rows) return;
  int experts = logits.width, top = routing.top, total = rows * top;
  std::vector<Assignment> assignments(total);
  device.pool.run(rows, [&](int r, int thread) {
    route(routing, logits.row(r), experts, &assignments[r * top], device.local[thread]);
  });

  std::vector<int> starts(experts + 1), sources(total);
  for (Assignment& assignment : assignments) assignment.place = starts[assignment.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<const Adapter*> own_adapters(adapters ? total : 0);
  for (int i = 0; i < total; ++i) {
    sources[assignments[i].place += starts[assignments[i].expert]] = i / top;
    if (adapters) own_adapters[assignments[i].place] = adapters[i / top];
  }

  int inner = hidden_width;
  float* space = device.for_experts.get<float>(total * (Tensor::stride_for(inner) + Tensor::stride_for(output.width)));
  Tensor hidden = {space, inner}, results = {hidden.row(total), output.width};
  std::vector<Matmul> up_matmuls, down_matmuls;
  for (int e = 0; e < experts; ++e) {
    int first = starts[e], count = starts[e + 1] - first;
    if (!count) continue;
    const Adapter* const* own = adapters ? &own_adapters[first] : nullptr;
    Tensor own_hidden = hidden.from_row(first);
    if (!gate_ups.empty())
      up_matmuls.push_back({gate_ups[e],
                            count,
                            input,
                            own_hidden.columns(first_hidden, gate_ups[e]->outputs),
                            {},
                            &norm,
                            &sources[first],
                            own});
    if (!downs.empty())
      down_matmuls.push_back({downs[e], count, own_hidden, results.from_row(first), {}, &kNoNorm, nullptr, own});
  }
  run_adapted_matmuls(device, up_matmuls, down_matmuls.empty() ? next : *down_matmuls[0].matrix);
  gather.run(hidden, total);
  run_adapted_matmuls(device, down_matmuls, next);

  device.pool.run(rows, [&](int r, int) {
    for (int k = 0; k < output.width; k += kLanes) {
      F sum = {};
      for (const Assignment& assignment : std::span(&assignments[r * top], top))
        sum = fma(splat(assignment.weight), load<F>(results.row(assignment.place) + k), sum);
      store(output.row(r) + k, residual.data ? sum + load<F>(residual.row(r) + k) : sum);
    }
  });
}

}  // namespace isoserve

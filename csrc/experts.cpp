#include "experts.h"

#include <numeric>

namespace isoserve {
namespace {

struct Pick {
  int expert;
  float weight;
  // Its row among all of the experts' rows.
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

// Removes the best of the open indices and returns it. Ties go to the lowest.
int take_best(const float* values, int* open, int& count) {
  int* best = std::max_element(open, open + count, [&](int a, int b) { return values[a] < values[b]; });
  int index = *best;
  std::copy(best + 1, open + count--, best);
  return index;
}

void route(const Routing& routing, const float* logits, int experts, Pick* picks, Scratch& scratch) {
  int padded = round_up(experts, kSumLanes), size = experts / routing.groups, count = experts;
  float *scores = scratch.get<float>(5 * padded), *biased = scores + padded, *ranks = biased + padded;
  int *open = reinterpret_cast<int*>(ranks + padded), *groups = open + padded;
  score(logits, experts, routing.sigmoid, scores);
  for (int i = 0; i < experts; ++i) biased[i] = routing.bias.empty() ? scores[i] : scores[i] + routing.bias[i];
  std::iota(open, open + experts, 0);
  if (routing.top_groups < routing.groups) {
    for (int group = 0; group < routing.groups; ++group) {
      ranks[group] = 0, groups[group] = group;
      for (int left = size; left > size - routing.group_top;)
        ranks[group] += biased[take_best(biased, open + group * size, left)];
    }
    int closed = routing.groups;
    while (closed > routing.groups - routing.top_groups) take_best(ranks, groups, closed);
    count = 0;
    for (int i = 0; i < experts; ++i)
      if (!std::binary_search(groups, groups + closed, i / size)) open[count++] = i;
  }
  for (int i = 0; i < routing.top; ++i) picks[i].expert = take_best(biased, open, count);
  std::ranges::sort(picks, picks + routing.top, {}, &Pick::expert);
  float sum = 0;
  for (int i = 0; i < routing.top; ++i) sum += scores[picks[i].expert];
  for (int i = 0; i < routing.top; ++i)
    picks[i].weight = scores[picks[i].expert] / (routing.normalize ? sum + 1e-20f : 1) * routing.scale;
}

}  // namespace

void Experts::run(Device& device, int rows, const Adapter* const* adapters, const Matrix& next) const {
  if (!rows) return;
  int experts = logits.width, top = routing.top, total = rows * top;
  std::vector<Pick> picks(total);
  device.pool.run(
      rows, [&](int r, int thread) { route(routing, logits.row(r), experts, &picks[r * top], device.local[thread]); });

  std::vector<int> starts(experts + 1), sources(total);
  for (Pick& pick : picks) pick.place = starts[pick.expert + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<const Adapter*> own_adapters(adapters ? total : 0);
  for (int i = 0; i < total; ++i) {
    sources[picks[i].place += starts[picks[i].expert]] = i / top;
    if (adapters) own_adapters[picks[i].place] = adapters[i / top];
  }

  int inner = hidden_width;
  float* space = device.for_experts.get<float>(total * (Tensor::stride_for(inner) + Tensor::stride_for(output.width)));
  Tensor hidden = {space, inner}, results = {hidden.row(total), output.width};
  std::vector<Product> widen, narrow;
  for (int e = 0; e < experts; ++e) {
    int first = starts[e], count = starts[e + 1] - first;
    if (!count) continue;
    const Adapter* const* own = adapters ? &own_adapters[first] : nullptr;
    Tensor own_hidden = hidden.from_row(first);
    if (!gate_ups.empty())
      widen.push_back({gate_ups[e],
                       count,
                       input,
                       own_hidden.columns(first_hidden, gate_ups[e]->outputs),
                       {},
                       &norm,
                       &sources[first],
                       own});
    if (!downs.empty())
      narrow.push_back({downs[e], count, own_hidden, results.from_row(first), {}, &kNoNorm, nullptr, own});
  }
  multiply_adapted(device, widen, narrow.empty() ? next : *narrow[0].matrix);
  gather.run(hidden, total);
  multiply_adapted(device, narrow, next);

  device.pool.run(rows, [&](int r, int) {
    for (int k = 0; k < output.width; k += kLanes) {
      F sum = {};
      for (const Pick& pick : std::span(&picks[r * top], top))
        sum = fma(splat(pick.weight), load<F>(results.row(pick.place) + k), sum);
      store(output.row(r) + k, sum + load<F>(residual.row(r) + k));
    }
  });
}

}  // namespace isoserve

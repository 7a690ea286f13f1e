// The RMS norm and the layer norm. Matmuls and attention apply one to each row as they read it.
#pragma once

#include <cmath>
#include <vector>

#include "device.h"

namespace isoserve {

struct Norm {
  Norm() = default;
  Norm(std::vector<float> values, float epsilon, bool centered = false, std::vector<float> bias = {})
      : width(int(values.size())), epsilon(epsilon), centered(centered), weights(std::move(values)), bias(bias) {
    weights.resize(round_up(width, kGroup));
    if (!bias.empty()) this->bias.resize(weights.size());
  }

  // A width of 0 stands for no norm.
  int width = 0;
  float epsilon = 0;
  // A layer norm subtracts the mean first, and may add a bias last.
  bool centered = false;
  std::vector<float> weights, bias;

  // Returns `count` values, normed and padded with zeros to whole groups. The result is in `spare`, or is `x`
  // itself if nothing had to change.
  const float* apply(const float* x, int count, float* spare) const {
    int padded = round_up(count, kGroup);
    if (count != padded) {
      std::fill(std::copy_n(x, count, spare), spare + padded, 0.0f);
      x = spare;
    }
    if (!width) return x;
    if (centered) {
      RowSum sum;
      for (int k = 0; k < padded; k += kLanes) sum.part[k / kLanes % kSumVectors] += load<F>(x + k);
      float mean = sum.total() / count;
      for (int k = 0; k < padded; k += kLanes) store(spare + k, load<F>(x + k) - mean);
      std::fill(spare + count, spare + padded, 0.0f);
      x = spare;
    }
    RowSum squares;
    for (int k = 0; k < padded; k += kSumLanes) {
      UNROLL for (int i = 0; i < kSumVectors; ++i) {
        F values = load<F>(x + k + i * kLanes);
        squares.part[i] = fma(values, values, squares.part[i]);
      }
    }
    float scale = 1 / std::sqrt(squares.total() / count + epsilon);
    for (int k = 0; k < padded; k += kLanes) store(spare + k, load<F>(x + k) * scale * load<F>(&weights[k]));
    for (size_t k = 0; k < bias.size(); k += kLanes) store(spare + k, load<F>(spare + k) + load<F>(&bias[k]));
    return spare;
  }
};

inline const Norm kNoNorm;

}  // namespace isoserve

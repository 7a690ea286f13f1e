// The operations that read a Matrix.
#pragma once

#include "batch.h"
#include "matrix.h"
#include "norm.h"

namespace isoserve {

// output = residual + matrix(norm(input)) + bias. A gated matrix gives gate(first half) * second half.
struct Product {
  const Matrix* matrix;
  int rows;
  Tensor input, output, residual = {};
  const Norm* norm = &kNoNorm;
  // The rest are null, or have an entry for each row: the row of the input that it reads, its adapter or
  // null, and what that adapter adds after the bias.
  const int* picks = nullptr;
  const Adapter* const* adapters = nullptr;
  const float* const* additions = nullptr;
};

// Runs independent products as one job. The start of `next` is prefetched as the last one ends.
void multiply(Device& device, std::span<const Product> products, const Matrix& next);

// Copies the weights of one output, which makes a tied output head its own embedding table.
void copy_output(const Matrix& matrix, int output, float* to);

}  // namespace isoserve

// The operations that read a Matrix.
#pragma once

#include "matrix.h"

namespace isoserve {

// output = residual + matrix(norm(input)) + bias. A gated matrix gives silu(gate) * up.
struct Linear {
  const Matrix* matrix;
  Tensor input, output, residual;
  // The weights of an RMS norm, padded to whole groups, or none.
  std::vector<float> norm;
  float epsilon;
  // The matrix that the step reads next. Its start is prefetched as this one ends.
  const Matrix* next;

  void run(Device& device, int rows) const;
};

// Copies the weights of one output, which makes a tied output head its own embedding table.
void copy_output(const Matrix& matrix, int output, float* to);

}  // namespace isoserve

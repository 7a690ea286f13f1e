// Low-rank adapters. Each row adds its own adapter's b(a(x)) as separate chains, and nothing is merged.
#pragma once

#include <unordered_map>

#include "linear.h"

namespace isoserve {

struct Adapter {
  struct Factors {
    const Matrix *a, *b;
  };

  // By the matrix that they add to. For a gated one, `b` gives both halves in turn.
  std::unordered_map<const Matrix*, Factors> factors;
};

// `multiply`, after setting the products' additions from their adapters.
void multiply_adapted(Device& device, std::span<Product> products, const Matrix& next);

}  // namespace isoserve

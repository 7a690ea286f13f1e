// The activation functions, which a matmul's epilogue and `Combine` apply. docs/reference/arithmetic.md defines them.
#pragma once

#include "maths.h"

namespace isoserve {

// kGelu is the tanh approximation, and kGeluErf the exact function. kClampedSilu is gpt-oss's.
enum class Activation { kNone, kSilu, kGelu, kGeluErf, kQuickGelu, kClampedSilu, kRelu2, kSigmoid, kTanh };

constexpr float kQuickGeluSlope = 1.702f, kSwigluLimit = 7;

// Returns 1 / sigmoid(x).
INLINE F inverse_sigmoid(F x) { return 1 + exp(x < -60 ? splat(60) : -x); }
INLINE F silu(F x) { return x / inverse_sigmoid(x); }
// GELU's tanh approximation, written as x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3)).
INLINE F gelu(F x) { return x / inverse_sigmoid(x * fma(x * x, splat(0.0713548162726f), splat(1.5957691216057f))); }

// The tail of the normal distribution is formula 7.1.26 of Abramowitz and Stegun, which errs by less than 1e-7.
INLINE F gelu_erf(F x) {
  F t = 1 / fma(abs(x), splat(0.2316418883f), splat(1)), series = splat(0.5307027145f);
  UNROLL for (float term : {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f})
    series = fma(series, t, splat(term));
  F tail = series * t * exp(x * x * -0.5f);
  return x * (x < 0 ? tail : 1 - tail);
}

INLINE F tanh(F x) {
  F e = exp(-2 * abs(x)), size = (1 - e) / (1 + e);
  return x < 0 ? -size : size;
}

// Returns log(1 + exp(x)), as max(x, 0) + 2 atanh(e / (2 + e)) with e = exp(-|x|).
INLINE F softplus(F x) {
  F e = exp(-abs(x)), t = e / (2 + e), series = {};
  for (int n = 15; n > 0; n -= 2) series = fma(series, t * t, splat(2.0f / n));
  return fma(series, t, x < 0 ? F{} : x);
}

// Every comparison here lets a NaN through, so that it reaches the logits.
INLINE F activate(Activation activation, F x) {
  switch (activation) {
    case Activation::kNone:
      return x;
    case Activation::kSilu:
      return silu(x);
    case Activation::kGelu:
      return gelu(x);
    case Activation::kGeluErf:
      return gelu_erf(x);
    case Activation::kClampedSilu:
      x = x > kSwigluLimit ? splat(kSwigluLimit) : x;
      [[fallthrough]];
    case Activation::kQuickGelu:
      return x / inverse_sigmoid(x * kQuickGeluSlope);
    case Activation::kRelu2:
      return x < 0 ? F{} : x * x;
    case Activation::kSigmoid:
      return 1 / inverse_sigmoid(x);
    case Activation::kTanh:
      return tanh(x);
  }
  __builtin_unreachable();
}

// Returns activation(gate) * x. gpt-oss also clamps x, and adds one to it.
INLINE F apply_gate(Activation activation, F gate, F x) {
  if (activation == Activation::kClampedSilu)
    x = (x > kSwigluLimit ? splat(kSwigluLimit) : x < -kSwigluLimit ? splat(-kSwigluLimit) : x) + 1;
  return activate(activation, gate) * x;
}

}  // namespace isoserve

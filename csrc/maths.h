// Elementary functions and row sums that give the same bits on every processor, which a maths library's don't.
// docs/reference/arithmetic.md defines each of them.
#pragma once

#include <limits>

#include "simd.h"

namespace isoserve {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class T>
constexpr T ceil_div(T a, std::type_identity_t<T> b) {
  return (a + b - 1) / b;
}

template <class T>
constexpr T round_up(T a, std::type_identity_t<T> b) {
  return ceil_div(a, b) * b;
}

// Returns where part `index` starts when `count` things are cut into nearly equal parts.
constexpr int part_start(int count, int index, int parts) {
  uint64_t product = uint64_t(count) * index;
  // Older processors divide 32 bits several times faster.
  return product >> 32 ? product / parts : uint32_t(product) / parts;
}

// Adding this rounds a small number to an integer, to nearest even, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

INLINE F round_to_integer(F a) { return (a + kRounder) - kRounder; }

// Valid for x up to 60. Below -60 it returns 0, which keeps products clear of the denormal range.
INLINE F exp(F x) {
  constexpr float kBiased = kRounder + 127;
  F biased = fma(x, splat(0x1.715476p0f), splat(kBiased)), n = biased - kBiased;
  // ln 2 in two parts, the first short enough for an exact product.
  F r = fma(n, splat(-0x1.7f7d1cp-20f), fma(n, splat(-0x1.62e4p-1f), x));
  // A minimax fit within ln 2 / 2 of zero, with a relative error of 1e-7.
  F p = splat(0x1.0fa7ecp-7f);
  p = fma(p, r, splat(0x1.573aaep-5f));
  p = fma(p, r, splat(0x1.555a6cp-3f));
  p = fma(p, r, splat(0x1.fffdc4p-2f));
  p = fma(p, r, splat(0x1.fffff6p-1f));
  p = fma(p, r, splat(1));
  return x < -60 ? F{} : p * F(U(biased) << 23);
}

// Valid for x of at least 1. It sums the series of atanh.
inline float log(float x) {
  uint32_t bits = std::bit_cast<uint32_t>(x);
  double mantissa = std::bit_cast<float>((bits & 0x7fffff) | 0x3f800000);
  double t = (mantissa - 1) / (mantissa + 1), series = 0;
  for (int n = 23; n > 0; n -= 2) series = series * (t * t) + 1.0 / n;
  return float((int(bits >> 23) - 127) * 0x1.62e42fefa39efp-1 + 2 * t * series);
}

// Sums the Taylor series after taking out whole turns. It is accurate to float32 for angles up to 2^24.
INLINE void cos_sin(double angle, float& cos, float& sin) {
  double turns = (angle * 0x1.45f306dc9c883p-3 + 0x1.8p52) - 0x1.8p52;
  double r = angle - turns * 0x1.921fb54442d18p2, square = r * r, c = 1, s = 1;
  UNROLL for (int n = 24; n > 0; n -= 2) {
    c = 1 - c * square * (1.0 / (n * (n - 1)));
    s = 1 - s * square * (1.0 / (n * (n + 1)));
  }
  cos = float(c), sin = float(s * r);
}

// Sums along a row run in 16 logical lanes, whatever the vector width.
constexpr int kSumLanes = 16, kSumVectors = kSumLanes / kLanes;

struct RowSum {
  F part[kSumVectors] = {};

  INLINE float total() {
    UNROLL for (int half = kSumVectors / 2; half > 0; half /= 2) UNROLL
      for (int i = 0; i < half; ++i) part[i] += part[i + half];
    return fold(part[0], [](F a, F b) { return a + b; });
  }
};

template <class T>
INLINE auto largest(T a) {
  return fold(a, [](T x, T y) { return max(x, y); });
}

INLINE int32_t total(I a) {
  return fold(a, [](I x, I y) { return x + y; });
}

}  // namespace isoserve

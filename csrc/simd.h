// The thin vector layer: the only file that names an instruction. The sources are compiled once per
// instruction set, and every function here gives the same value in each lane on all of them.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(ISOSERVE_AVX2) || defined(ISOSERVE_AVX512)
#include <immintrin.h>
#elif defined(ISOSERVE_NEON)
#include <arm_neon.h>
#else
#define ISOSERVE_PORTABLE
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#if defined(ISOSERVE_PORTABLE) || defined(ISOSERVE_SANITIZED)
#define UNROLL  // It would double the build's time, for loops that are slow anyway.
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace isoserve {

// A tile of kTileRows by two vectors leaves just enough registers for its operands.
#if defined(ISOSERVE_AVX512)
constexpr int kLanes = 16, kTileRows = 12;
#define ISOSERVE_X86(name) _mm512_##name
using Native = __m512i;
#elif defined(ISOSERVE_AVX2)
constexpr int kLanes = 8, kTileRows = 6;
#define ISOSERVE_X86(name) _mm256_##name
using Native = __m256i;
#elif defined(ISOSERVE_NEON)
constexpr int kLanes = 4, kTileRows = 12;
#else
constexpr int kLanes = 4, kTileRows = 6;
#endif
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kLineBytes = 64;

using F = float __attribute__((vector_size(kVectorBytes)));
using I = int32_t __attribute__((vector_size(kVectorBytes)));
using U = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

template <class T>
INLINE T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  memcpy(to, &value, sizeof value);
}

// These two touch only the first `count` floats, which may be none or more than a vector. Other lanes load as zero.
INLINE F load_some(const float* from, int count) {
  if (__builtin_expect(count >= kLanes, true)) return load<F>(from);
  float some[kLanes] = {};
  for (int i = 0; i < count; ++i) some[i] = from[i];
  return load<F>(some);
}

INLINE void store_some(float* to, F value, int count) {
  if (__builtin_expect(count >= kLanes, true)) return store(to, value);
  for (int i = 0; i < count; ++i) to[i] = value[i];
}

INLINE F splat(float value) { return value - F{}; }
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Tells the core that it is spinning.
INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

// Holds a value in a register at this point. Without it the compiler regroups integer sums, or loads
// an operand once per use.
template <class T>
INLINE void pin([[maybe_unused]] T& value) {
#if defined(ISOSERVE_X86)
  asm("" : "+v"(value));
#elif defined(ISOSERVE_NEON)
  asm("" : "+w"(value));
#endif
}

INLINE F fma(F a, F b, F c) {
#if defined(ISOSERVE_X86)
  return ISOSERVE_X86(fmadd_ps)(a, b, c);
#elif defined(ISOSERVE_NEON)
  return vfmaq_f32(c, a, b);
#else
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#endif
}

INLINE F max(F a, F b) {
#if defined(ISOSERVE_X86)
  return ISOSERVE_X86(max_ps)(a, b);
#else
  return a > b ? a : b;
#endif
}

INLINE I max(I a, I b) { return a > b ? a : b; }
INLINE F min(F a, F b) { return a < b ? a : b; }
INLINE F abs(F a) { return F(U(a) & 0x7fffffff); }
INLINE F to_float(I a) { return __builtin_convertvector(a, F); }
INLINE I truncate(F a) { return __builtin_convertvector(a, I); }

INLINE I lane_numbers() {
  I numbers = {};
  UNROLL for (int i = 0; i < kLanes; ++i)
    numbers[i] = i;
  return numbers;
}

// Lane i takes the value of lane i ^ Distance.
template <int Distance, class T>
INLINE T exchange(T a) {
#if defined(__clang__)
  T result = {};
  UNROLL for (int i = 0; i < kLanes; ++i)
    result[i] = a[i ^ Distance];
  return result;
#else
  return __builtin_shuffle(a, lane_numbers() ^ Distance);
#endif
}

// Takes lanes from a and b in turn, starting at lane First of each.
template <int First, int... Lane>
INLINE F zip(F a, F b, std::integer_sequence<int, Lane...>) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

INLINE void transpose(F (&rows)[kLanes]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>();
  UNROLL for (int round = 1; round < kLanes; round *= 2) {
    F zipped[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kEach);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEach);
    }
    UNROLL for (int i = 0; i < kLanes; ++i)
      rows[i] = zipped[i];
  }
}

// Reduces the lanes to one value in a fixed order: the two halves first, then quarters, and so on.
template <int Distance = kLanes / 2, class T, class Combine>
INLINE auto fold(T a, Combine combine) {
  a = combine(a, exchange<Distance>(a));
  if constexpr (Distance > 1) return fold<Distance / 2>(a, combine);
  else return a[0];
}

// Returns a bit for each lane in which a >= b.
INLINE unsigned lanes_at_least(F a, F b) {
#if defined(ISOSERVE_AVX512)
  return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ);
#elif defined(ISOSERVE_AVX2)
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ));
#else
  return fold((a >= b) & (1 << lane_numbers()), [](I x, I y) { return x | y; });
#endif
}

// Stores the low byte of each lane.
INLINE void store_bytes(void* to, I a) {
#if defined(ISOSERVE_AVX2)
  __m256i bytes = _mm256_shuffle_epi8(Native(a), _mm256_set1_epi32(0x0c080400));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_set1_epi64x(4ll << 32))[0]);
#else
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  store(to, __builtin_convertvector(a, Narrow));
#endif
}

// float16.

inline float half_to_float(uint16_t half) {
  uint32_t sign = uint32_t(half >> 15) << 31, rest = half & 0x7fff;
  uint32_t bits = rest < 0x400 ? std::bit_cast<uint32_t>(float(rest) * 0x1p-24f)
                               : (rest << 13) + (rest < 0x7c00 ? 112u << 23 : 224u << 23);
  return std::bit_cast<float>(sign | bits);
}

inline uint16_t float_to_half(float value) {
#if defined(ISOSERVE_X86)
  return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  uint32_t bits = std::bit_cast<uint32_t>(value), sign = bits >> 31 << 15, rest = bits & 0x7fffffff;
  if (rest >= 143u << 23) return sign | (rest > 0x7f800000 ? 0x7e00 : 0x7c00);
  // Adding one half leaves the value, rounded to a multiple of 2^-24, in the low bits.
  if (rest < 113u << 23) return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5f) & 0x7ff);
  return sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
#endif
}

INLINE F load_halves(const char* from) {
#if defined(ISOSERVE_AVX512)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(ISOSERVE_AVX2)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(ISOSERVE_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  F result = {};
  for (int i = 0; i < kLanes; ++i) result[i] = half_to_float(load<uint16_t>(from + 2 * i));
  return result;
#endif
}

// float8 (e4m3fn). It is loaded by shifting its bits into a float16. That keeps denormals right, and makes each
// value 256 times too small, which the caller corrects with kFloat8Gain.

constexpr float kFloat8Gain = 256, kLargestFloat8 = 448;

INLINE F load_float8s(const char* from) {
#if defined(ISOSERVE_AVX512)
  __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
  return _mm512_cvtph_ps(_mm256_andnot_si256(_mm256_set1_epi16(0x4000), halves));
#elif defined(ISOSERVE_AVX2)
  __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))), 7);
  return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), halves));
#else
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  Halves halves = __builtin_convertvector(load<Codes>(from), Halves) << 7 & 0xbfff;
  return load_halves(reinterpret_cast<char*>(&halves));
#endif
}

// Converts the low byte of each 16 bits to float16 in `halves[0]`, and the high byte in `halves[1]`.
INLINE void float8_pairs_to_halves(Shorts pairs, Shorts* halves) {
  using Signed = int16_t __attribute__((vector_size(kVectorBytes)));
#if defined(ISOSERVE_X86)
  halves[0] = Shorts(ISOSERVE_X86(maddubs_epi16)(ISOSERVE_X86(set1_epi16)(128), Native(pairs))) & 0xbfff;
#else
  halves[0] = Shorts(Signed(pairs << 8) >> 1) & 0xbfff;
#endif
  halves[1] = Shorts(Signed(pairs) >> 1) & 0xbf80;
#if defined(ISOSERVE_X86)
  // Widening from memory leaves the shuffle port alone.
  asm("" : "+m"(halves[0]), "+m"(halves[1]));
#endif
}

// Rounds to the nearest float8, with ties to even, and saturates. The code is in each lane's low byte.
INLINE I to_float8(F a) {
  F size = min(abs(a), splat(kLargestFloat8));
  I bits = I(size), normal = (bits + 0x7ffff + (bits >> 20 & 1) - (120 << 23)) >> 20;
  // Adding 2^14 leaves a denormal, as a multiple of 2^-9, in the low bits.
  return (size < 0x1p-6f ? I(size + 0x1p14f) & 15 : normal) | I(U(a) >> 31 << 7);
}

// Sixteen floats, indexed by the low four bits of each lane.
struct Table {
  F part[16 / kLanes];

  INLINE F operator[](U at) const {
#if defined(ISOSERVE_AVX512)
    return _mm512_permutexvar_ps(Native(at), part[0]);
#elif defined(ISOSERVE_AVX2)
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(part[0], Native(at)),
                            _mm256_permutevar8x32_ps(part[1], Native(at)), F(at << 28));
#elif defined(ISOSERVE_NEON)
    return F(vqtbl4q_u8(load<uint8x16x4_t>(part), Bytes((at & 15) * 0x04040404 + 0x03020100)));
#else
    F result = {};
    for (int i = 0; i < kLanes; ++i) result[i] = part[at[i] / kLanes % 4][at[i] % kLanes];
    return result;
#endif
  }
};

// bfloat16, which is held in pairs: the even element in a lane's low half, the odd one in its high half.

INLINE F even_of(U pairs) { return F(pairs << 16); }
INLINE F odd_of(U pairs) { return F(pairs & 0xffff0000); }

// Rounds to nearest, with ties to even. A NaN is left alone, since the carry could turn it into a number.
INLINE F round_to_bfloat16(F a) {
  U bits = U(a);
  return odd_of(a == a ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000);
}

#if defined(ISOSERVE_BF16)
constexpr bool kPairDot = true;
#else
constexpr bool kPairDot = false;
#endif

// Adds `weights * input` to the sums of one row of a tile. With Pairs, both hold pairs of bfloat16, and the product
// of the odd elements is added first. On x86 this is assembly, since GCC would shuffle the sums between registers.
template <bool Pairs, int Count>
INLINE void accumulate_row([[maybe_unused]] int row, F (&sums)[Count], const F (&weights)[Count], const float& input) {
#if defined(ISOSERVE_AVX2)
  if constexpr (Count == 2) {
    F inputs;
    asm("vbroadcastss %5, %2; vfmadd231ps %2, %3, %0; vfmadd231ps %2, %4, %1"
        : "+v"(sums[0]), "+v"(sums[1]), "=&v"(inputs)
        : "v"(weights[0]), "v"(weights[1]), "m"(input));
    return;
  }
#endif
  // A pair's bits aren't a float32, so they are broadcast as an integer, which can't alter them.
  F inputs = Pairs ? F(U{} + load<uint32_t>(&input)) : splat(input);
  UNROLL for (int i = 0; i < Count; ++i) {
    F sum = sums[i];
#if defined(ISOSERVE_AVX512)
    // AVX-512 can fetch the input within the FMA, which trades an instruction for a load. Doing so on every
    // other row suits both a core that is alone and one that shares its issue slots with a sibling thread.
    if (Count == 1 || (Count == 2 && row % 2 == 0)) {
      if constexpr (Pairs) asm("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights[i]), "m"(input));
      else asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(weights[i]), "m"(input));
    } else {
      if constexpr (Pairs) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights[i]), "v"(inputs));
      else asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(weights[i]), "v"(inputs));
    }
#else
    sum = fma(weights[i], inputs, sum);
#endif
    sums[i] = sum;
  }
}

// Bytes. Lookups and zips act within each run of 16.

INLINE Bytes load_table(const void* from) {
#if defined(ISOSERVE_AVX512)
  return Bytes(_mm512_broadcast_i32x4(load<__m128i>(from)));
#elif defined(ISOSERVE_AVX2)
  return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(from)));
#else
  return load<Bytes>(from);
#endif
}

#if defined(ISOSERVE_X86)
INLINE Bytes lookup(Bytes table, Bytes at) { return Bytes(ISOSERVE_X86(shuffle_epi8)(Native(table), Native(at))); }
INLINE U zip_low(Bytes a, Bytes b) { return U(ISOSERVE_X86(unpacklo_epi8)(Native(a), Native(b))); }
INLINE U zip_high(Bytes a, Bytes b) { return U(ISOSERVE_X86(unpackhi_epi8)(Native(a), Native(b))); }
// Undoes the zips, for elements below 256.
INLINE Bytes unzip(Shorts low, Shorts high) { return Bytes(ISOSERVE_X86(packus_epi16)(Native(low), Native(high))); }
#elif defined(ISOSERVE_NEON)
INLINE Bytes lookup(Bytes table, Bytes at) { return vqtbl1q_u8(table, at); }
INLINE U zip_low(Bytes a, Bytes b) { return U(vzip1q_u8(a, b)); }
INLINE U zip_high(Bytes a, Bytes b) { return U(vzip2q_u8(a, b)); }
INLINE Bytes unzip(Shorts low, Shorts high) { return vuzp1q_u8(Bytes(low), Bytes(high)); }
#else
inline Bytes lookup(Bytes table, Bytes at) {
  for (int i = 0; i < 16; ++i) at[i] = table[at[i]];
  return at;
}
inline U zip_from(int first, Bytes a, Bytes b) {
  Shorts result = {};
  for (int i = 0; i < 8; ++i) result[i] = a[first + i] | b[first + i] << 8;
  return U(result);
}
inline U zip_low(Bytes a, Bytes b) { return zip_from(0, a, b); }
inline U zip_high(Bytes a, Bytes b) { return zip_from(8, a, b); }
inline Bytes unzip(Shorts low, Shorts high) {
  Bytes result = {};
  for (int i = 0; i < 8; ++i) result[i] = low[i], result[8 + i] = high[i];
  return result;
}
#endif

// Integer dot products: each lane adds four products of a weight byte and a signed input byte.

#if defined(ISOSERVE_NEON)
constexpr int kInt8Offset = 0;
#else
constexpr int kInt8Offset = 128;  // On x86, one operand must be unsigned.
#endif

// This is exact only if the magnitudes in each pair of inputs sum to at most 128, as vpmaddubsw saturates past that.
INLINE I quad_dot(U weights, U inputs, I sum) {
#if defined(ISOSERVE_VNNI)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
  return sum;
#elif defined(ISOSERVE_X86)
  Native pairs = ISOSERVE_X86(maddubs_epi16)(Native(weights), Native(inputs));
  return sum + I(ISOSERVE_X86(madd_epi16)(pairs, ISOSERVE_X86(set1_epi16)(1)));
#elif defined(ISOSERVE_NEON)
  return vdotq_s32(sum, int8x16_t(weights), int8x16_t(inputs));
#else
  UNROLL for (int i = 0; i < 4; ++i)
    sum += I(weights >> 8 * i & 255) * (I(inputs << (24 - 8 * i)) >> 24);
  return sum;
#endif
}

// Does two quad_dots. The inputs at places 0 and 1 of both quads are added in 16 bits, as are those at places 2 and 3.
// So this is exact only if, in each such four, the positive inputs and the negative ones each sum to at most 128.
INLINE I double_quad_dot(const U (&weights)[2], const U (&inputs)[2], I sum) {
#if defined(ISOSERVE_X86) && !defined(ISOSERVE_VNNI)
  Shorts fours = Shorts(ISOSERVE_X86(maddubs_epi16)(Native(weights[0]), Native(inputs[0]))) +
                 Shorts(ISOSERVE_X86(maddubs_epi16)(Native(weights[1]), Native(inputs[1])));
  return sum + I(ISOSERVE_X86(madd_epi16)(Native(fours), ISOSERVE_X86(set1_epi16)(1)));
#else
  return quad_dot(weights[1], inputs[1], quad_dot(weights[0], inputs[0], sum));
#endif
}

// Like quad_dot, for small weights. A sum that starts at zero may take eight calls with weights below 32, or four
// with weights below 64, and then finish_small_dots.
#if defined(ISOSERVE_X86) && !defined(ISOSERVE_VNNI)
INLINE I small_dot(U weights, U inputs, I sum) {
  return I(Shorts(sum) + Shorts(ISOSERVE_X86(maddubs_epi16)(Native(weights), Native(inputs))));
}
INLINE I finish_small_dots(I sum) { return I(ISOSERVE_X86(madd_epi16)(Native(sum), ISOSERVE_X86(set1_epi16)(1))); }
#else
INLINE I small_dot(U weights, U inputs, I sum) { return quad_dot(weights, inputs, sum); }
INLINE I finish_small_dots(I sum) { return sum; }
#endif

}  // namespace isoserve

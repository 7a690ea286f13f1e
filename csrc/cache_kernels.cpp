#include "cache_kernels.h"

namespace isoserve {
namespace {

void round_all_to_bfloat16(float* x, int size) {
  for (int i = 0; i < size; i += kLanes) store(x + i, round_to_bfloat16(load<F>(x + i)));
}

uint32_t pair_of(const float* x) { return load<uint32_t>(x) >> 16 | load<uint32_t>(x + 1); }

// Converts padded float32 values to `dtype` in place, keeping their order.
template <Dtype dtype>
void narrow(float* x, int size, float scale) {
  char* out = reinterpret_cast<char*>(x);
  for (int i = 0; dtype != Dtype::kFloat32 && i < size; i += kLanes) {
    using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
    F values = load<F>(x + i);
    if constexpr (dtype == Dtype::kFloat8) store_bytes(out + i, to_float8(values / scale));
    else if constexpr (dtype == Dtype::kBfloat16)
      store(out + 2 * i, __builtin_convertvector(U(round_to_bfloat16(values)) >> 16, Halves));
    else
      for (int k = 0; k < kLanes; ++k) store(out + 2 * (i + k), float_to_half(values[k]));
  }
}

template <Dtype dtype>
void store_token(const Attention& op, int row, int head, char* keys, char* values, int token, float* buffer) {
  // A lane of keys holds a pair of bfloat16.
  constexpr int kBytes = size_of(dtype), kKeyBytes = dtype == Dtype::kBfloat16 ? 4 : kBytes;
  int size = op.cache->head_size;
  values += token * round_up(size, kGroup) * kBytes;
  op.heads.key(row, head, size, buffer);
  narrow<dtype>(buffer, size, op.key_scale);
  if (op.cache->latent) return void(memcpy(values, buffer, size * kBytes));
  for (int at = 0; at < size * kBytes; at += kKeyBytes)
    memcpy(keys + at * kPageTokens + token * kKeyBytes, reinterpret_cast<char*>(buffer) + at, kKeyBytes);
  std::fill(std::copy_n(op.heads.values.row(row) + head * size, size, buffer), buffer + round_up(size, kGroup), 0.0f);
  if constexpr (dtype == Dtype::kBfloat16) {
    for (int i = 0; i < size; i += 2 * kLanes)
      store(values + 2 * i,
            U(round_to_bfloat16(load<F>(buffer + i))) >> 16 | U(round_to_bfloat16(load<F>(buffer + i + kLanes))));
  } else {
    narrow<dtype>(buffer, size, op.value_scale);
    memcpy(values, buffer, size * kBytes);
  }
}

template <Dtype dtype>
void interleave_query(float* head, int size, float* out) {
  if constexpr (dtype == Dtype::kBfloat16) {
    round_all_to_bfloat16(head, size);
    if constexpr (!kPairDot)
      for (int i = 0; i < size; i += kLanes) store(head + i, exchange<1>(load<F>(head + i)));
  }
  for (int i = 0; i < size; i += 2, out += 2 * kTileRows) {
    if constexpr (kPairDot && dtype == Dtype::kBfloat16) store(out, pair_of(head + i));
    else memcpy(out, head + i, 8);
  }
}

template <Dtype dtype>
constexpr auto kScorers = for_each_height<kTileRows>([]<int Rows>() { return &score_tile<dtype, Rows>; });
template <Dtype dtype>
constexpr auto kWeighers = for_each_height<kTileRows>([]<int Rows>() { return &weigh_tile<dtype, Rows>; });

// Scores a latent cache. It transposes two pages at a time, and passes the ordinary kernel a page table that names
// the copies.
template <Dtype dtype>
void score_latents(const StripeRange& range, int rows, const float* queries, float scale, float* scores, float* keys) {
  static constexpr int32_t kTable[2 * kStripes] = {0, 0, 0, 0, 0, 0, 0, 0, 1};
  constexpr Dtype kKeys = dtype == Dtype::kBfloat16 ? dtype : Dtype::kFloat32;
  size_t bytes = kPageTokens * round_up(range.head_size, kGroup) * size_of(kKeys);
  StripeRange copies = {{reinterpret_cast<char*>(keys), 0, bytes, 0}, kTable, 0, 0, 0, range.head_size, 0, true};
  int end = range.before(ceil_div(range.to, kPageTokens));
  for (int index = range.before(ceil_div(range.from, kPageTokens)); index < end; index += 2) {
    int count = std::min(2, end - index);
    for (int i = 0; i < count; ++i)
      transpose_latents<dtype>(range.head.keys(range.table[range.page(index + i)]), range.upcoming(index + i),
                               range.head_size, reinterpret_cast<F*>(copies.head.keys(i)));
    copies.to = (copies.page(count - 1) + 1) * kPageTokens;
    kScorers<kKeys>[rows - 1](copies, queries, scale, scores + index* kPageScores);
  }
}

template <Dtype dtype>
constexpr CacheKernels kKernelsOf = {store_token<dtype>, interleave_query<dtype>, score_latents<dtype>, kScorers<dtype>,
                                     kWeighers<dtype>};
constexpr CacheKernels kCacheKernels[] = {kKernelsOf<Dtype::kFloat32>, kKernelsOf<Dtype::kFloat16>,
                                          kKernelsOf<Dtype::kBfloat16>, kKernelsOf<Dtype::kFloat8>};

}  // namespace

const CacheKernels& cache_kernels(Dtype dtype) { return kCacheKernels[int(dtype)]; }

}  // namespace isoserve

#include "heads.h"

namespace isoserve {
namespace {

// Applies RoPE. The first dimension of each pair goes in the first half of the result.
void rotate(const float* __restrict x, const float* __restrict cos_sin, int size, bool interleaved,
            float* __restrict out) {
  int half = size / 2, i = 0;
  auto rotate_pair = [&]<class T>(T a, T b) INLINED {
    T cos = load<T>(cos_sin + i), sin = load<T>(cos_sin + half + i);
    store(out + i, a * cos - b * sin), store(out + half + i, b * cos + a * sin);
  };
  for (; interleaved && i < half; ++i) rotate_pair(x[2 * i], x[2 * i + 1]);
  for (; i + kLanes <= half; i += kLanes) rotate_pair(load<F>(x + i), load<F>(x + half + i));
  for (; i < half; ++i) rotate_pair(x[i], x[half + i]);
}

// Writes a head that starts with the values of `plain` and ends with those of `rotary`, rotated.
void assemble_head(const Heads& heads, int row, const float* plain, const float* rotary, int size, float* out) {
  int rotary_size = heads.cos_sin.width;
  std::copy_n(plain, size - rotary_size, out);
  rotate(rotary, heads.cos_sin.row(row), rotary_size, heads.interleaved, out + size - rotary_size);
  std::fill(out + size, out + round_up(size, kGroup), 0.0f);
}

const float* normed(const Norm& norm, const float* x, int size, float* out) {
  return norm.width ? norm.apply(x, norm.width, out + round_up(size, kGroup)) : x;
}

}  // namespace

void Heads::query(int row, int head, int size, float* out) const {
  if (absorbed.data) {
    const float* end = queries.row(row) + (head + 1) * (queries.width / count);
    assemble_head(*this, row, absorbed.row(row) + head * (size - cos_sin.width), end - cos_sin.width, size, out);
  } else {
    const float* x = normed(query_norm, queries.row(row) + head * size, size, out);
    assemble_head(*this, row, x + cos_sin.width, x, size, out);
  }
}

void Heads::key(int row, int head, int size, float* out) const {
  const float *stored = keys.row(row) + head * size, *x = normed(key_norm, stored, size, out);
  if (absorbed.data) assemble_head(*this, row, x, stored + size - cos_sin.width, size, out);
  else assemble_head(*this, row, x + cos_sin.width, x, size, out);
}

void compute_rope_cos_sin(Device& device, const Batch& batch, const std::vector<float>& frequencies,
                          const std::vector<int>& axes, float scale, Tensor output) {
  constexpr int kRun = 32;
  int rows = int(batch.rows.size()), half = int(frequencies.size());
  device.pool.run(ceil_div(rows, kRun), [&](int task, int) {
    for (int r = task * kRun; r < std::min(rows, (task + 1) * kRun); ++r) {
      float* out = output.row(r);
      ImageRow image = batch.image_row(r);
      // The angle is rounded to float32, as it was when the model was trained.
      for (int i = 0; i < half; ++i) {
        float position = float(batch.rows[r].position + (axes.empty() ? 0 : image.rope_shifts[axes[i]]));
        cos_sin(position * frequencies[i], out[i], out[half + i]);
      }
      for (int i = 0; i < 2 * half; ++i) out[i] *= scale;
    }
  });
}

}  // namespace isoserve

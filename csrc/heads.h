// Where attention finds each head's query, key and value, and how it norms and rotates them.
#pragma once

#include "batch.h"
#include "norm.h"

namespace isoserve {

// Writes each row's cosines, then its sines, times `scale`. For multimodal RoPE, `axes` says which of an
// `ImageRow`'s shifts each frequency takes.
void compute_rope_cos_sin(Device& device, const Batch& batch, const std::vector<float>& frequencies,
                          const std::vector<int>& axes, float scale, Tensor output);

// The inputs of one layer's `Attention`. In grouped-query attention the heads lie side by side in `queries`, `keys`
// and `values`, and RoPE rotates the start of each query and key, which may be all of it or none. The rotated
// part moves to the end of the head.
//
// If `absorbed` is set, the attention is latent (MLA). All heads share one key, which is a normed latent followed by
// a rotated part, and the latent is also the value. A head's query is its slice of `absorbed`, followed by the
// rotated end of its slice of `queries`.
struct Heads {
  int count;
  Tensor queries, keys, values, absorbed, cos_sin;
  Norm query_norm, key_norm;
  // Whether rotation pairs each dimension with the next, and not with the one half a head on.
  bool interleaved;
  // Whether `queries` and `cos_sin` hold only the logits rows. The layer must then have no keys of its own.
  bool selected = false;

  // Each writes a normed and rotated head of `size` values, padded with zeros to a multiple of kGroup. `out` needs
  // room for twice the padded size.
  void query(int row, int head, int size, float* out) const;
  void key(int row, int head, int size, float* out) const;
};

}  // namespace isoserve

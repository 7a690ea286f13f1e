#include "rows.h"

namespace isoserve {

void Combine::run(Device& device, int rows) const {
  device.pool.run(rows, [&](int r, int) {
    for (int k = 0; k < output.width; k += kLanes) {
      int count = output.width - k;
      F x = load_some(input.row(r) + k, count);
      if (gate.data)
        x = apply_gate(activation, gate.width == 1 ? splat(*gate.row(r)) : load_some(gate.row(r) + k, count), x);
      x *= scale;
      if (residual.data) x += load_some(residual.row(r) + k, count);
      store_some(output.row(r) + k, x, count);
    }
  });
}

void Normalize::run(Device& device, int rows) const {
  int size = norms[0].width;
  device.pool.run(rows, [&](int r, int thread) {
    float* spare = device.local[thread].get<float>(round_up(size, kGroup));
    for (size_t group = 0; group < norms.size(); ++group)
      std::copy_n(norms[group].apply(input.row(r) + group * size, size, spare), size, output.row(r) + group * size);
  });
}

void soft_cap(float* logits, int count, float cap) {
  for (int k = 0; k < count; k += kLanes) store(logits + k, tanh(load<F>(logits + k) / cap) * cap);
}

}  // namespace isoserve

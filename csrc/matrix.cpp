#include "matrix.h"

#include <numeric>

namespace isoserve {
namespace {

// The rows of one panel. Padding has no data.
struct PanelRows {
  Source rows[kPanel];
  int inputs;
};

void widen(const char* from, Dtype dtype, int count, float* to, int stride) {
  if (dtype == Dtype::kBfloat16)
    for (int k = 0; k < count; ++k) to[k * stride] = std::bit_cast<float>(uint32_t(load<uint16_t>(from + 2 * k)) << 16);
  else if (dtype == Dtype::kFloat16)
    for (int k = 0; k < count; ++k) to[k * stride] = half_to_float(load<uint16_t>(from + 2 * k));
  else
    for (int k = 0; k < count; ++k) to[k * stride] = load<float>(from + 4 * k);
}

// Rewrites the rows that have another dtype into `spare`, which holds a panel of float32.
void convert(PanelRows& panel, Dtype dtype, float* spare) {
  for (Source& row : panel.rows) {
    if (!row.data || row.dtype == dtype) continue;
    widen(row.data, row.dtype, panel.inputs, spare, 1);
    char* out = reinterpret_cast<char*>(spare);
    for (int k = 0; dtype != Dtype::kFloat32 && k < panel.inputs; k += kLanes) {
      F values = load<F>(spare + k);
      U rounded = U(round_to_bfloat16(values)) >> 16;
      for (int i = 0; i < kLanes; ++i)
        store(out + 2 * (k + i), dtype == Dtype::kFloat16 ? float_to_half(values[i]) : uint16_t(rounded[i]));
    }
    row = {out, 1, dtype};
    spare += round_up(panel.inputs, kGroup);
  }
}

// out[k][lane] = element k of the lane's row, padded with zeros to whole groups.
template <class T>
void transpose(const PanelRows& panel, int element_bytes, T* out) {
  int bytes = panel.inputs * element_bytes, whole = bytes / sizeof(T);
  int count = round_up(panel.inputs, kGroup) * element_bytes / sizeof(T);
  constexpr int kRun = kLineBytes / sizeof(T);
  for (int first = 0; first < count; first += kRun) {
    for (int lane = 0; lane < kPanel; ++lane) {
      const char* row = panel.rows[lane].data;
      T run[kRun];
      if (row && first + kRun <= whole) {
        memcpy(run, row + first * sizeof(T), sizeof run);
      } else {
        memset(run, 0, sizeof run);
        int left = bytes - first * int(sizeof(T));
        if (row && left > 0) memcpy(run, row + first * sizeof(T), left);
      }
  UNROLL for (int k = 0; k < kRun; ++k) out[(first + k) * kPanel + lane] = run[k];
    }
  }
}

size_t compress(const char* plain, int blocks, char* out, char* spare) {
  constexpr int kPlainBytes = 4 * kVectorBytes;
  // Two tallies, so that a run of equal bytes doesn't wait on one counter. Half of the weights suffice.
  uint32_t counts[2][256] = {};
  for (int i = 0; i < blocks * kPlainBytes; i += 8) ++counts[0][uint8_t(plain[i + 1])], ++counts[1][uint8_t(plain[i + 7])];
  uint32_t order[256];
  for (int i = 0; i < 256; ++i) order[i] = (counts[0][i] + counts[1][i]) << 8 | i;
  std::nth_element(order, order + 16, order + 256, std::greater());
  CompressedHeader header;
  std::copy_n(order, 16, header.high_bytes);
  Bytes table = load_table(header.high_bytes);

  std::vector<uint32_t> plain_blocks;
  char* at = spare;
  for (int block = 0; block < blocks; ++block, plain += kPlainBytes) {
    Bytes low[2], codes[2] = {}, wrong = {};
    for (int half = 0; half < 2; ++half) {
      auto a = load<Shorts>(plain + 2 * half * kVectorBytes), b = load<Shorts>(plain + (2 * half + 1) * kVectorBytes);
      Bytes high = unzip(a >> 8, b >> 8);
      low[half] = unzip(a & 255, b & 255);
      UNROLL for (uint8_t code = 1; code < 16; ++code)
        codes[half] = high == header.high_bytes[code] ? Bytes{} + code : codes[half];
      wrong |= lookup(table, codes[half]) ^ high;
    }
    if (fold(U(wrong), [](U a, U b) { return a | b; })) {
      plain_blocks.push_back(uint32_t(at - spare));
      memcpy(at, plain, kPlainBytes);
      at += kPlainBytes;
    } else {
      for (Bytes part : {Bytes(U(codes[0]) | U(codes[1]) << 4), low[0], low[1]}) store(at, part), at += kVectorBytes;
    }
  }
  header.first_block = round_up(sizeof header + 4 * (plain_blocks.size() + 1), kVectorBytes);
  for (uint32_t& offset : plain_blocks) offset += header.first_block;
  plain_blocks.push_back(0);
  store(out, header);
  memcpy(out + sizeof header, plain_blocks.data(), 4 * plain_blocks.size());
  memcpy(out + header.first_block, spare, at - spare);
  return header.first_block + (at - spare);
}

// out[k][lane] as float32, for one group.
void widen_group(const PanelRows& panel, int group, float (*out)[kPanel]) {
  int first = group * kGroup, count = std::min(kGroup, panel.inputs - first);
  memset(out, 0, kGroup * sizeof *out);
  for (int lane = 0; lane < kPanel; ++lane) {
    auto [data, _, dtype] = panel.rows[lane];
    if (data) widen(data + first * size_of(dtype), dtype, count, &out[0][lane], kPanel);
  }
}

// Each lane is one output's group. Levels run from -Half to Half - 1.
template <int Half>
struct Quantizer {
  F weights[kGroup];

  F level(int k, F inverse) const {
    return min(max(round_to_integer(weights[k] * inverse), splat(-Half)), splat(Half - 1));
  }

  static F invert(F scale) { return abs(scale) > 0x1p-100f ? 1 / scale : F{}; }

  // Tries scales that put the largest weight near the lowest level, refits each by least squares, and
  // keeps the one with the least squared error.
  F best_scale() const {
    F peak = {}, poison = {};
    for (F weight : weights) peak = abs(weight) > abs(peak) ? weight : peak, poison += weight - weight;
    F best = {}, least = splat(kInfinity);
    for (int trial = -4; trial <= 4; ++trial) {
      F inverse = invert(peak / -(Half + (Half > 8 ? trial * 0.5f - 1.5f : trial * 0.25f))), cross = {}, square = {};
      for (int k = 0; k < kGroup; ++k) {
        F q = level(k, inverse);
        cross = fma(q, weights[k], cross), square = fma(q, q, square);
      }
      F scale = round_to_bfloat16(cross / max(square, splat(1))), error = {};
      inverse = invert(scale);
      for (int k = 0; k < kGroup; ++k) {
        F miss = fma(level(k, inverse), -scale, weights[k]);
        error = fma(miss, miss, error);
      }
      best = error < least ? scale : best, least = min(error, least);
    }
    // A weight that isn't finite must still show in the logits.
    return round_to_bfloat16(best + poison);
  }
};

template <Format format>
size_t quantize(const PanelRows& panel, char* out) {
  constexpr bool kBytes = format == Format::kInt8;
  int groups = ceil_div(panel.inputs, kGroup);
  for (int group = 0; group < groups; ++group, out += group_bytes(format)) {
    float wide[kGroup][kPanel];
    widen_group(panel, group, wide);
    U scales = {}, quads[kGroup / 4][2] = {};
    for (int side = 0; side < 2; ++side) {
      Quantizer<kBytes ? 128 : 8> quantizer;
      for (int k = 0; k < kGroup; ++k) quantizer.weights[k] = load<F>(&wide[k][side * kLanes]);
      F scale = quantizer.best_scale(), inverse = quantizer.invert(scale);
      scales |= U(scale) >> (side ? 0 : 16);
      for (int k = 0; k < kGroup; ++k) {
        I level = truncate(quantizer.level(k, inverse)) + (kBytes ? kInt8Offset : kInt4Offset);
        quads[k / 4][side] |= (U(level) & 255) << k % 4 * 8;
      }
    }
    store(out, scales);
    if (kBytes) memcpy(out + kVectorBytes, quads, sizeof quads);
    else
      for (int i = 0; i < kGroup / 4; ++i) store(out + (1 + i) * kVectorBytes, quads[i][0] | quads[i][1] << 4);
  }
  return size_t(groups) * group_bytes(format);
}

// Returns the panel's size. `out` holds `room` bytes.
size_t pack_panel(PanelRows& panel, Format format, char* out, size_t room, Scratch& scratch) {
  int groups = ceil_div(panel.inputs, kGroup);
  char* plain = scratch.get(2 * room + size_t(groups) * group_bytes(Format::kFloat32));
  if (!is_integer(format)) {
    Dtype dtype = is_bfloat16(format) ? Dtype::kBfloat16 : format == Format::kFloat16 ? Dtype::kFloat16 : Dtype::kFloat32;
    convert(panel, dtype, reinterpret_cast<float*>(plain + 2 * room));
  }
  switch (format) {
    case Format::kFloat32: transpose(panel, 4, reinterpret_cast<uint32_t*>(out)); break;
    case Format::kFloat16: transpose(panel, 2, reinterpret_cast<uint16_t*>(out)); break;
    case Format::kBfloat16: transpose(panel, 2, reinterpret_cast<uint32_t*>(out)); break;
    case Format::kCompressed:
      transpose(panel, 2, reinterpret_cast<uint32_t*>(plain));
      return compress(plain, groups * kGroup / kBlock, out, plain + room);
    case Format::kInt8: return quantize<Format::kInt8>(panel, out);
    case Format::kInt4: return quantize<Format::kInt4>(panel, out);
  }
  return size_t(groups) * group_bytes(format);
}

}  // namespace

Matrix::Matrix(Device& device, std::span<const Source> sources, int inputs, Format format, bool gated)
    : format(format), gated(gated), inputs(inputs), outputs(0) {
  for (const Source& source : sources) outputs += source.rows;
  if (gated) outputs /= 2;
  int count = round_up(outputs, kGroup) / (gated ? kLanes : kPanel);
  size_t room = size_t(groups()) * group_bytes(format);
  if (format == Format::kCompressed)
    room = round_up(size_t(groups()) * (group_bytes(Format::kBfloat16) + kGroup) + 64, kLineBytes);

  char* end = device.weights.open(count * room);
  starts.push_back(end);
  // A panel's size is known only once it is packed, so a batch is packed aside and then closed up.
  int batch = std::max(4 * device.pool.threads(), int((1 << 20) / room));
  char* aside = device.shared.get(batch * room);
  std::vector<size_t> sizes(batch);
  for (int first = 0; first < count; first += batch) {
    int panels = std::min(batch, count - first);
    device.pool.run(panels, [&](int task, int thread) {
      PanelRows panel = {.rows = {}, .inputs = inputs};
      for (int lane = 0; lane < kPanel; ++lane) {
        int row = source_row(first + task, lane);
        if (row < 0) continue;
        const Source* source = sources.data();
        for (; row >= source->rows; ++source) row -= source->rows;
        panel.rows[lane] = {source->data + size_t(row) * inputs * size_of(source->dtype), 1, source->dtype};
      }
      sizes[task] = pack_panel(panel, format, aside + task * room, room, device.local[thread]);
    });
    for (int i = 0; i < panels; ++i) starts.push_back(end += sizes[i]);
    device.pool.run(panels, [&](int task, int) {
      memcpy(const_cast<char*>(starts[first + task]), aside + task * room, sizes[task]);
    });
  }
  device.weights.keep(bytes());
}

int Matrix::source_row(int panel, int lane) const {
  int output = gated ? panel * kLanes + lane % kLanes : panel * kPanel + lane;
  if (output >= outputs) return -1;
  return gated && lane >= kLanes ? outputs + output : output;
}

void Matrix::set_bias(std::span<const float> stacked) {
  bias.assign(size_t(panels()) * kPanel, 0);
  for (size_t i = 0; i < bias.size(); ++i)
    if (int row = source_row(i / kPanel, i % kPanel); row >= 0) bias[i] = stacked[row];
}

}  // namespace isoserve

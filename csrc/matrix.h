// A weight matrix, packed once into panels. A panel is two vectors wide and its lanes run along the
// outputs, so no sum ever crosses lanes. Along the inputs it is a stream of:
//
//   float32, float16   for each input, two vectors.
//   bfloat16           for each pair of inputs, two vectors of pairs.
//   compressed         bfloat16 in about 12 bits, without loss. A block of four inputs is a vector of 4-bit
//                      codes for the high bytes, then two vectors of low bytes. A block with a high byte
//                      that has no code stays as it is. The panel starts with a CompressedHeader.
//   int8, int4         for each group, a vector of pairs of bfloat16 scales, then for each four inputs two
//                      vectors of bytes, or one of nibbles with the first vector's in the low half.
#pragma once

#include <span>
#include <vector>

#include "device.h"

namespace isoserve {

enum class Format { kFloat32, kFloat16, kBfloat16, kCompressed, kInt8, kInt4 };

constexpr bool is_bfloat16(Format format) { return format == Format::kBfloat16 || format == Format::kCompressed; }
constexpr bool is_integer(Format format) { return format == Format::kInt8 || format == Format::kInt4; }

constexpr int kPanel = 2 * kLanes;
constexpr int kBlock = 4;
constexpr int kInt4Offset = 8;

// The bytes in one panel for kGroup inputs, with every block compressed.
constexpr int group_bytes(Format format) {
  constexpr int kVectors[] = {64, 32, 32, 24, 17, 9};
  return kVectors[int(format)] * kVectorBytes;
}

struct CompressedHeader {
  uint8_t high_bytes[16];
  uint32_t first_block;
  // The offsets of the plain blocks follow, in order, and then a zero. All count from the panel's start.
};

// Rows of a checkpoint's tensor, one for each output.
struct Source {
  const char* data;
  int rows;
  Dtype dtype;
};

struct Matrix {
  // Stacks the sources. A gated matrix has two, and a panel holds one vector of each.
  Matrix(Device& device, std::span<const Source> sources, int inputs, Format format, bool gated);

  Format format;
  bool gated;
  int inputs, outputs;
  // Each panel's start, then the end of the last.
  std::vector<const char*> starts;
  // Empty, or one for each lane of each panel.
  std::vector<float> bias;

  int panels() const { return int(starts.size()) - 1; }
  int groups() const { return ceil_div(inputs, kGroup); }
  size_t bytes() const { return starts.back() - starts.front(); }
  // Which of the stacked rows a lane holds, or -1 for padding.
  int source_row(int panel, int lane) const;
  void set_bias(std::span<const float> stacked);
};

}  // namespace isoserve

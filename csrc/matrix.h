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
//   float8             for each pair of inputs, two bytes for each lane.
//   table              nibbles as in int4, which index the matrix's table.
//   int table          the same, with the table rounded to int8 for the integer tiles.
//   hadamard           as int8, after the transform in hadamard.h.
//
// blocks.h describes the block formats.
//
// A group is kGroup consecutive inputs. In the last four formats, and in integers that the checkpoint had already
// quantized, `groups_per_scale` groups share a scale. Two vectors of float32 scales come before those groups, and
// may hold a zero point in their low bits.
#pragma once

#include <span>
#include <vector>

#include "activation.h"
#include "hadamard.h"

namespace isoserve {

enum class Format {
  kFloat32,
  kFloat16,
  kBfloat16,
  kCompressed,
  kInt8,
  kInt4,
  kFloat8,
  kTable,
  kIntTable,
  kHadamard,
  // The block formats, by their codes: 4, 5, 6 or 8 bits, or 4 bits that index a table.
  kBlock4,
  kBlock5,
  kBlock6,
  kBlock8,
  kBlockTable,
  kBlockFp4,
  kBlockFp4Halves
};

// GGUF's types, and the two FP4 formats with their nibbles in the order of safetensors files.
enum class BlockType {
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  kQ8_0,
  kQ4_K,
  kQ5_K,
  kQ6_K,
  kIQ4_NL,
  kIQ4_XS,
  kMXFP4,
  kMXFP4Pairs,
  kNVFP4Pairs
};
// How a group of a block format holds its scales. The last three also have a superblock's scales.
enum class BlockScaling { kHalf, kHalfWithMinimum, kBfloat16, kSignedBytes, kFloat8s, kBytesWithMinimum };

constexpr bool is_block(Format format) { return format >= Format::kBlock4; }
constexpr bool is_bfloat16(Format format) { return format == Format::kBfloat16 || format == Format::kCompressed; }
constexpr bool is_integer(Format format) {
  return format == Format::kInt8 || format == Format::kInt4 || format == Format::kIntTable ||
         format == Format::kHadamard || is_block(format);
}
constexpr bool has_table(Format format) { return format == Format::kTable || format == Format::kIntTable; }
constexpr bool is_scaled_float(Format format) { return format == Format::kFloat8 || format == Format::kTable; }
constexpr bool has_nibbles(Format format) { return format == Format::kInt4 || has_table(format); }

constexpr int kPanel = 2 * kLanes;
constexpr int kBlock = 4;
constexpr int kInt4Offset = 8;
// A 16-bit scale leaves these bits of a float32 free.
constexpr uint32_t kZeroBits = 31;

// The bytes in one panel for kGroup inputs, with every block compressed and without scales.
constexpr int group_bytes(Format format) {
  constexpr int kVectors[] = {64, 32, 32, 24, 16, 8, 16, 8, 8, 16, 8, 10, 12, 16, 8, 8, 8};
  return kVectors[int(format)] * kVectorBytes;
}

struct CompressedHeader {
  uint8_t high_bytes[16];
  uint32_t first_block;
  // The offsets of the plain blocks follow, in order, and then a zero. All count from the panel's start.
};

// Rows of a checkpoint's tensor, one for each output. With scales they are codes, and not of `dtype`.
struct Source {
  const char* data;
  int rows;
  Dtype dtype;
  // Both are [row][scale]. A block format has one scale for each row, which multiplies its superblocks' scales.
  const float* scales;
  const uint8_t* zeros;
  // Whether they are a file's pages, which can be dropped once they are packed.
  bool mapped;
};

// The type of a matrix in a block format.
struct Blocks {
  BlockType type;
  BlockScaling scaling;
  // The groups and the bytes in one block of a file.
  int groups, bytes;
  float zero;

  int group_scale_bytes() const { return scaling == BlockScaling::kHalfWithMinimum ? 2 * kVectorBytes : kVectorBytes; }
  int superblock_bytes() const {
    return kVectorBytes * (scaling == BlockScaling::kBytesWithMinimum ? 4
                           : scaling >= BlockScaling::kSignedBytes    ? 2
                                                                      : 0);
  }
};

// How a matrix's weights are encoded. Python's Packer chooses it.
struct Coding {
  Format format;
  // The groups that share a float32 scale, or 0.
  int groups_per_scale;
  uint32_t zero_bits;
  Table table;
  // What scales are multiplied by as they are packed, to make up for the size of the levels.
  float gain;
  uint8_t int_table[16];
  Blocks blocks = {};

  int scale_bytes() const {
    if (is_block(format)) return blocks.superblock_bytes();
    return groups_per_scale ? 2 * kVectorBytes : is_integer(format) ? kVectorBytes : 0;
  }
  // The bytes that one group takes, with the scales that only it has.
  int bytes_per_group() const { return group_bytes(format) + (is_block(format) ? blocks.group_scale_bytes() : 0); }
  int bytes_per_scale() const { return std::max(groups_per_scale, 1) * bytes_per_group(); }
  int scales_per_row(int groups) const { return ceil_div(groups, std::max(groups_per_scale, 1)); }
  size_t row_bytes(const Source& source, int inputs) const {
    if (is_block(format)) return size_t(inputs) / (blocks.groups * kGroup) * blocks.bytes;
    return !source.scales ? inputs * size_of(source.dtype) : has_nibbles(format) ? ceil_div(inputs, 2) : inputs;
  }
};

// Python creates one for each linear layer as the model loads, and the matmuls in linear.h read it.
struct Matrix : Coding {
  // Stacks the sources. A gated matrix has two, and a panel holds one vector of each.
  Matrix(Device& device, Arena& arena, std::span<const Source> sources, int inputs, const Coding& coding,
         Activation gate);

  // A gated matrix gives gate(first part) * second part. Another applies `activation` to each output.
  Activation gate, activation = Activation::kNone;
  int inputs, outputs;
  // Each panel's start, then the end of the last.
  std::vector<const char*> starts;
  // Empty, or one for each lane of each panel.
  std::vector<float> bias;
  // Empty, or the input that each column multiplies.
  std::vector<int> order;

  bool gated() const { return gate != Activation::kNone; }
  int panels() const { return int(starts.size()) - 1; }
  int groups() const { return ceil_div(inputs, kGroup); }
  size_t bytes() const { return starts.back() - starts.front(); }
  // Returns which of the stacked rows a lane holds, or -1 for padding.
  int source_row(int panel, int lane) const;
  void set_bias(std::span<const float> stacked);
};

}  // namespace isoserve

// Block formats: GGUF's quantized types, MXFP4 and NVFP4. A weight is (code - zero) * scale - minimum, or a table's
// entry times the scale. Each group of 32 inputs, or each half of one, has its own scale in one or two bytes, and
// the types that have superblocks multiply that by a float for each 256 inputs.
//
// A panel keeps all of those at their own size. It is a stream of superblocks, each with its float32 scales (two
// vectors, or four with minimums, or none) and then its groups. A group holds its scales, then its codes as in the
// formats int4 and int8, and then any higher bits: in each byte, those of one input of each quad.
#pragma once

#include "quantize.h"

namespace isoserve {

constexpr int kSuperblockGroups = 8;

constexpr bool has_halves(Format format) { return format == Format::kBlock6 || format == Format::kBlockFp4Halves; }
// Whether a code is a whole signed byte, or becomes one through the table.
constexpr bool has_byte_levels(Format format) { return format == Format::kBlock8 || format == Format::kBlockTable; }

// Returns how a matrix of this type is encoded.
Coding block_coding(BlockType type);
// Packs a panel from rows of blocks, as a file holds them. `spare` has a byte for each weight, in whole cache lines.
void pack_blocks(const PanelRows& panel, const Coding& coding, char* out, uint8_t* spare);

// The scales of one group, by the side of the panel and the half of the group.
struct BlockScales {
  F scales[2][2], minimums[2];
};

// `super` points to the superblock's scales, and `at` to the group's.
template <Format format>
INLINE BlockScales read_block_scales(BlockScaling scaling, const char* super, const char* at) {
  BlockScales result = {};
  UNROLL for (int side = 0; side < 2; ++side) {
    F(&scales)[2] = result.scales[side];
    U word = load<U>(at) >> 16 * side;
    auto outer = [&](int index) INLINED { return load<F>(super + (2 * index + side) * kVectorBytes); };
    if constexpr (format == Format::kBlockFp4) {
      scales[0] = even_of(word);
    } else if constexpr (format == Format::kBlockFp4Halves) {
      UNROLL for (int half = 0; half < 2; ++half)
        scales[half] = load_float8s(at + (2 * side + half) * kLanes) * outer(0);
    } else if (format == Format::kBlock6 || (format == Format::kBlockTable && scaling == BlockScaling::kSignedBytes)) {
      scales[0] = to_float(I(word << 24) >> 24) * outer(0), scales[1] = to_float(I(word << 16) >> 24) * outer(0);
    } else if (!has_byte_levels(format) && scaling == BlockScaling::kBytesWithMinimum) {
      scales[0] = to_float(I(word & 255)) * outer(0), result.minimums[side] = to_float(I(word >> 8 & 255)) * outer(1);
    } else {
      scales[0] = load_halves(at + side * kVectorBytes / 2);
      if (!has_byte_levels(format) && scaling == BlockScaling::kHalfWithMinimum)
        result.minimums[side] = -load_halves(at + (2 + side) * kVectorBytes / 2);
    }
  }
  return result;
}

// Returns the codes of four inputs in each lane, one to a byte. `at` points to the group's codes.
template <Format format>
INLINE U read_block_codes(const char* at, int quad, int side, Bytes table) {
  if constexpr (format == Format::kBlock8) return load<U>(at + (2 * quad + side) * kVectorBytes);
  U codes = load<U>(at + quad * kVectorBytes) >> 4 * side & 0x0f0f0f0f;
  auto high_bits = [&](int vector, int first_bit, uint32_t mask) INLINED {
    U bits = load<U>(at + (kGroup / 4 + vector) * kVectorBytes);
    return (first_bit < 4 ? bits << (4 - first_bit) : bits >> (first_bit - 4)) & mask;
  };
  if constexpr (format == Format::kBlock4) return codes;
  else if constexpr (format == Format::kBlock5) return codes | high_bits(side, quad, 0x10101010);
  else if constexpr (format == Format::kBlock6) return codes | high_bits(quad / 4 * 2 + side, quad % 4 * 2, 0x30303030);
  else return U(lookup(table, Bytes(codes)));
}

}  // namespace isoserve

// The inner loop of the matmuls on the block formats of blocks.h.
#pragma once

#include "blocks.h"
#include "tiles.h"

namespace isoserve {

// One group of one row, quantized as in `InputGroup`.
struct BlockInputGroup {
  int8_t levels[kGroup];
  float scale;
  // For levels that are whole bytes, this takes their offset back out of the sum.
  int32_t correction;
  // Minus the sum of the levels, times the scale: of the group, or of each half where the format has halves.
  float negated_sums[2];
};

template <Format format>
constexpr int kBlockLines = ceil_div(2 * kVectorBytes + group_bytes(format), kLineBytes);

// Sums each group's codes times inputs exactly. The chain takes that sum, and then the term for the zero and the
// minimum, for each group or half of one in rising order.
template <Format format, int Rows>
void block_tile(Cursor* cursors, const Pass& pass) {
  constexpr bool kBytes = has_byte_levels(format);
  constexpr int kQuads = kGroup / 4, kHalves = 1 + has_halves(format), kLines = kBlockLines<format>;
  Cursor cursor = *cursors;
  const Blocks blocks = pass.coding->blocks;
  int super_bytes = pass.coding->scale_bytes(), bytes_per_scale = pass.coding->bytes_per_scale();
  Bytes table = load_table(pass.coding->int_table);
  F* __restrict sums = pass.sums;
  if (pass.fresh) UNROLL
    for (int i = 0; i < 2 * Rows; ++i) sums[i] = F{};
  auto* x = reinterpret_cast<const BlockInputGroup*>(pass.inputs);
  for (auto* end = x + pass.groups * Rows; x != end; x += Rows, cursor.at += group_bytes(format)) {
    if (cursor.at == cursor.mark) cursor.advance_scales(super_bytes, bytes_per_scale);
    const char* scales_at = std::exchange(cursor.at, cursor.at + blocks.group_scale_bytes());
    cursor.prefetch_some<kLines % kQuads>();
    UNROLL for (int half = 0; half < kHalves; ++half) {
      I dots[Rows][2];
      UNROLL for (int r = 0; r < Rows; ++r)
        dots[r][0] = dots[r][1] = I{} + (kBytes ? x[r].correction : 0);
      UNROLL for (int quad = half * kQuads / kHalves; quad < (half + 1) * kQuads / kHalves; ++quad) {
        cursor.prefetch_some<kLines / kQuads>();
        U weights[2];
        UNROLL for (int side = 0; side < 2; ++side)
          weights[side] = read_block_codes<format>(cursor.at, quad, side, table), pin(weights[side]);
        UNROLL for (int r = 0; r < Rows; ++r) {
          U inputs = U{} + load<uint32_t>(x[r].levels + 4 * quad);
          UNROLL for (int side = 0; side < 2; ++side) {
            I dot = kBytes ? quad_dot(weights[side], inputs, dots[r][side])
                           : small_dot(weights[side], inputs, dots[r][side]);
            pin(dot);
            dots[r][side] = dot;
          }
        }
      }
      BlockScales group = read_block_scales<format>(blocks.scaling, cursor.entry, scales_at);
      UNROLL for (int side = 0; side < 2; ++side) {
        F scale = group.scales[side][half], offset = fma(scale, splat(blocks.zero), group.minimums[side]);
        UNROLL for (int r = 0; r < Rows; ++r) {
          F dot = to_float(kBytes ? dots[r][side] : finish_small_dots(dots[r][side]));
          F sum = fma(dot, scale * x[r].scale, sums[2 * r + side]);
          sums[2 * r + side] = kBytes ? sum : fma(offset, splat(x[r].negated_sums[half]), sum);
        }
      }
    }
  }
  *cursors = cursor;
}

// Writes the weights of one lane of a panel.
template <Format format>
void copy_block_lane(const Matrix& matrix, int panel, int side, int lane, float* to) {
  const Blocks& blocks = matrix.blocks;
  Cursor cursor(matrix.starts[panel], format);
  Bytes table = load_table(matrix.int_table);
  for (int group = 0; group < matrix.groups(); ++group, cursor.at += group_bytes(format)) {
    if (cursor.at == cursor.mark) cursor.advance_scales(matrix.scale_bytes(), matrix.bytes_per_scale());
    BlockScales scales = read_block_scales<format>(blocks.scaling, cursor.entry, cursor.at);
    cursor.at += blocks.group_scale_bytes();
    for (int k = 0; k < kGroup; ++k) {
      uint8_t code = read_block_codes<format>(cursor.at, k / 4, side, table)[lane] >> k % 4 * 8;
      float level = has_byte_levels(format) ? int8_t(code - kInt8Offset) : code - blocks.zero;
      *to++ = level * scales.scales[side][has_halves(format) ? k / 16 : 0][lane] - scales.minimums[side][lane];
    }
  }
}

}  // namespace isoserve

// Reads the blocks of each type as files hold them, and rearranges them into the panels that blocks.h describes.
#include "blocks.h"

namespace isoserve {
namespace {

using Sixteen = uint8_t __attribute__((vector_size(16)));

// Twice the values of FP4 (E2M1), and the levels of IQ4_NL and IQ4_XS.
constexpr int8_t kFp4Levels[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr int8_t kIq4Levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};

// One group's scales, as its panel will hold them, and its superblock's.
struct StoredScales {
  uint16_t first, second;
  float outer[2];
};

float half_at(const uint8_t* at) { return half_to_float(load<uint16_t>(at)); }

// Sixteen bytes hold a group: its first half in the low nibbles, and its second in the high ones.
void split_nibbles(const uint8_t* from, uint8_t* codes) {
  store(codes, load<Sixteen>(from) & 15), store(codes + 16, load<Sixteen>(from) >> 4);
}

// Each byte holds two neighbours, the first in its low nibble.
void unzip_nibbles(const uint8_t* from, uint8_t* codes) {
  for (int i = 0; i < 16; ++i) store(codes + 2 * i, uint16_t((from[i] | from[i] << 4) & 0x0f0f));
}

// Puts `mask`'s bits of each of 32 bytes, after a shift to the right, into the codes at bit `place`.
void add_bits(const uint8_t* from, int shift, uint8_t mask, int place, uint8_t* codes) {
  for (int i = 0; i < kGroup; i += 16) {
    Sixteen bits = (load<Sixteen>(from + i) >> shift & mask) << place;
    store(codes + i, place ? load<Sixteen>(codes + i) | bits : bits);
  }
}

// Decodes group `index` of a block into 32 codes.
StoredScales read_group(BlockType type, const uint8_t* block, int index, uint8_t* codes) {
  using enum BlockType;
  StoredScales stored = {load<uint16_t>(block), load<uint16_t>(block + 2), {}};
  switch (type) {
    case kQ4_0:
    case kIQ4_NL:
      split_nibbles(block + 2, codes);
      break;
    case kQ4_1:
      split_nibbles(block + 4, codes);
      break;
    case kQ5_0:
    case kQ5_1: {
      const uint8_t* high = block + (type == kQ5_0 ? 2 : 4);
      split_nibbles(high + 4, codes);
      for (int i = 0; i < kGroup; ++i) codes[i] |= (load<uint32_t>(high) >> i & 1) << 4;
      break;
    }
    case kQ8_0:
      for (int i = 0; i < kGroup; i += 16) store(codes + i, load<Sixteen>(block + 2 + i) ^ uint8_t(kInt8Offset));
      break;
    case kQ4_K:
    case kQ5_K: {
      // Twelve bytes hold eight scales and eight minimums, of six bits each.
      const uint8_t* at = block + 4 + index;
      int scale = index < 4 ? at[0] & 63 : (at[4] & 15) | at[-4] >> 6 << 4;
      int minimum = index < 4 ? at[4] & 63 : at[4] >> 4 | at[0] >> 6 << 4;
      add_bits(block + (type == kQ4_K ? 16 : 48) + index / 2 * 32, index % 2 * 4, 15, 0, codes);
      if (type == kQ5_K) add_bits(block + 16, index, 1, 4, codes);
      stored = {uint16_t(scale | minimum << 8), 0, {half_at(block), half_at(block + 2)}};
      break;
    }
    case kQ6_K:
      add_bits(block + index / 4 * 64 + index % 2 * 32, index % 4 / 2 * 4, 15, 0, codes);
      add_bits(block + 128 + index / 4 * 32, index % 4 * 2, 3, 4, codes);
      stored = {load<uint16_t>(block + 192 + 2 * index), 0, {half_at(block + 208)}};
      break;
    case kIQ4_XS: {
      int scale = (block[4 + index / 2] >> index % 2 * 4 & 15) | (stored.second >> 2 * index & 3) << 4;
      split_nibbles(block + 8 + 16 * index, codes);
      stored = {uint8_t(scale - 32), 0, {half_at(block)}};
      break;
    }
    case kMXFP4:
    case kMXFP4Pairs:
      (type == kMXFP4 ? split_nibbles : unzip_nibbles)(block + 1, codes);
      // The scale is half of 2^(byte - 127), as a bfloat16.
      stored.first = uint16_t(std::max(block[0] - 1, 0) << 7);
      break;
    case kNVFP4Pairs:
      unzip_nibbles(block + 2, codes), stored.outer[0] = kFloat8Gain / 2;
      break;
  }
  return stored;
}

void write_group_scales(BlockScaling scaling, StoredScales stored, int lane, char* out) {
  int side = lane / kLanes, own = lane % kLanes;
  if (scaling == BlockScaling::kHalf || scaling == BlockScaling::kHalfWithMinimum) {
    store(out + 2 * lane, stored.first);
    if (scaling == BlockScaling::kHalfWithMinimum) store(out + kVectorBytes + 2 * lane, stored.second);
  } else if (scaling == BlockScaling::kFloat8s) {
    for (int half = 0; half < 2; ++half) out[(2 * side + half) * kLanes + own] = char(stored.first >> 8 * half);
  } else {
    store(out + 4 * own + 2 * side, stored.first);
  }
}

// `words` is [quad][side], with four codes in each lane.
void write_group_codes(Format format, const U* words, char* out) {
  constexpr int kQuads = kGroup / 4;
  if (format == Format::kBlock8) return void(memcpy(out, words, 2 * kQuads * kVectorBytes));
  U high[4] = {};
  for (int quad = 0; quad < kQuads; ++quad) {
    const U* pair = words + 2 * quad;
    store(out + quad * kVectorBytes, (pair[0] & 0x0f0f0f0f) | (pair[1] & 0x0f0f0f0f) << 4);
    for (int side = 0; side < 2; ++side) {
      U bits = pair[side] >> 4 & 0x03030303;
      if (format == Format::kBlock5) high[side] |= bits << quad;
      else high[quad / 4 * 2 + side] |= bits << quad % 4 * 2;
    }
  }
  memcpy(out + kQuads * kVectorBytes, high, group_bytes(format) - kQuads * kVectorBytes);
}

}  // namespace

Coding block_coding(BlockType type) {
  using enum BlockScaling;
  // In the order of BlockType.
  constexpr std::pair<Format, Blocks> kTypes[] = {
      {Format::kBlock4, {BlockType::kQ4_0, kHalf, 1, 18, 8}},
      {Format::kBlock4, {BlockType::kQ4_1, kHalfWithMinimum, 1, 20, 0}},
      {Format::kBlock5, {BlockType::kQ5_0, kHalf, 1, 22, 16}},
      {Format::kBlock5, {BlockType::kQ5_1, kHalfWithMinimum, 1, 24, 0}},
      {Format::kBlock8, {BlockType::kQ8_0, kHalf, 1, 34, 0}},
      {Format::kBlock4, {BlockType::kQ4_K, kBytesWithMinimum, 8, 144, 0}},
      {Format::kBlock5, {BlockType::kQ5_K, kBytesWithMinimum, 8, 176, 0}},
      {Format::kBlock6, {BlockType::kQ6_K, kSignedBytes, 8, 210, 32}},
      {Format::kBlockTable, {BlockType::kIQ4_NL, kHalf, 1, 18, 0}},
      {Format::kBlockTable, {BlockType::kIQ4_XS, kSignedBytes, 8, 136, 0}},
      {Format::kBlockFp4, {BlockType::kMXFP4, kBfloat16, 1, 17, 12}},
      {Format::kBlockFp4, {BlockType::kMXFP4Pairs, kBfloat16, 1, 17, 12}},
      {Format::kBlockFp4Halves, {BlockType::kNVFP4Pairs, kFloat8s, 1, 18, 12}}};
  auto [format, blocks] = kTypes[int(type)];
  Coding coding = {format, kSuperblockGroups, 0, {}, 1, {}, blocks};
  for (int i = 0; i < 16; ++i)
    coding.int_table[i] = uint8_t(format == Format::kBlockTable ? kIq4Levels[i] + kInt8Offset : kFp4Levels[i] + 12);
  return coding;
}

void pack_blocks(const PanelRows& panel, const Coding& coding, char* out, uint8_t* spare) {
  const Blocks& blocks = coding.blocks;
  int groups = panel.inputs / kGroup, stride = round_up(panel.inputs, kLineBytes);
  int super_bytes = coding.scale_bytes(), group_stride = coding.bytes_per_scale() / kSuperblockGroups;
  auto start_of = [&](int group) { return out + (group / kSuperblockGroups + 1) * super_bytes + group * group_stride; };
  memset(spare, 0, kPanel * stride);
  for (int lane = 0; lane < kPanel; ++lane) {
    const Source& row = panel.rows[lane];
    auto* block = reinterpret_cast<const uint8_t*>(row.data);
    for (int group = 0, index = 0; group < groups; ++group) {
      StoredScales stored = {};
      if (block) stored = read_group(blocks.type, block, index, spare + lane * stride + group * kGroup);
      if (block && ++index == blocks.groups) index = 0, block += blocks.bytes;
      write_group_scales(blocks.scaling, stored, lane, start_of(group));
      for (int i = 0; group % kSuperblockGroups == 0 && i < super_bytes / (2 * kVectorBytes); ++i)
        store(start_of(group) - super_bytes + 4 * (i * kPanel + lane), block ? stored.outer[i] * *row.scales : 0);
    }
  }
  // A cache line of each row makes two groups.
  for (int group = 0; group < groups; group += 2) {
    U words[2 * kLineBytes / 4];
    for (int side = 0; side < 2; ++side) {
      for (int quad = 0; quad < kLineBytes / 4; quad += kLanes) {
        F square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i)
          square[i] = load<F>(spare + (side * kLanes + i) * stride + group * kGroup + 4 * quad);
        isoserve::transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i)
          words[2 * (quad + i) + side] = U(square[i]);
      }
    }
    for (int i = 0; i < std::min(2, groups - group); ++i)
      write_group_codes(coding.format, words + i * kGroup / 2, start_of(group + i) + blocks.group_scale_bytes());
  }
}

}  // namespace isoserve

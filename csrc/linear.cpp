#include "linear.h"

#include <cmath>

#include "tiles.h"

namespace isoserve {
namespace {

// The inputs in one pass: unpacked, they fill half of a 32 KB first-level cache.
constexpr int kPassGroups = 16384 / (kGroup * kPanel * 4);
// A task reuses each unpacked weight for up to this many rows, and each input for up to kTaskPanels.
constexpr int kBandRows = 256, kTaskPanels = 256 / kPanel;
// Inputs up to this size stay in the second-level cache from one task to the next.
constexpr size_t kCachedInputBytes = 256 << 10;

struct Kernels {
  const TileKernel *leaders, *followers;
  int follower_rows, leader_prefetches, follower_prefetches;  // The prefetches are per group.
  int input_bytes;                                            // For one group of one row.
};

template <Format format, int Count, bool Leads>
constexpr auto kFloatTiles = for_each_height<Count>([]<int Rows>() { return &float_tile<format, Rows, Leads>; });

template <Format format>
constexpr auto kIntegerTiles = for_each_height<kLeadRows>([]<int Rows>() { return &integer_tile<format, Rows>; });

template <Format format>
constexpr Kernels kernels_for() {
  if constexpr (is_integer(format)) {
    auto* tiles = kIntegerTiles<format>.data();
    return {tiles, tiles, kLeadRows, kIntegerLines<format>, kIntegerLines<format>, sizeof(InputGroup)};
  } else {
    constexpr int kBlocks = kGroup / kBlock;
    constexpr Format kUnpacked = in_pairs(format) ? Format::kBfloat16 : Format::kFloat32;
    return {kFloatTiles<format, kLeadRows, true>.data(),
            kFloatTiles<kUnpacked, kTileRows, false>.data(),
            kTileRows,
            kBlocks * Reader<format>::kLines,
            kBlocks * kFollowerLines,
            kBlocks * Reader<format>::kSteps * 4};
  }
}

constexpr Kernels kKernels[] = {kernels_for<Format::kFloat32>(),  kernels_for<Format::kFloat16>(),
                                kernels_for<Format::kBfloat16>(), kernels_for<Format::kCompressed>(),
                                kernels_for<Format::kInt8>(),     kernels_for<Format::kInt4>()};

// A run of rows, cut into a leading tile and followers of nearly equal height.
struct Band {
  int first, rows, lead, followers;

  Band(int first, int rows, int follower_rows) : first(first), rows(rows) {
    followers = ceil_div(std::max(0, rows - kLeadRows), follower_rows);
    lead = std::min(kLeadRows, ceil_div(rows, followers + 1));
  }

  // The first row of a tile, counted within the band.
  int start(int tile) const { return tile ? lead + (tile > 1 ? (rows - lead) * (tile - 1) / followers : 0) : 0; }
};

// How one product is cut into tasks: each is a band of rows by a run of panels.
struct Split {
  const Matrix& matrix;
  const Kernels& kernels;
  int rows, bands, passes, tile_panels, task_panels, columns;

  Split(const Matrix& matrix, int rows, int threads) : matrix(matrix), kernels(kKernels[int(matrix.format)]), rows(rows) {
    bands = ceil_div(rows, kBandRows);
    // With many threads, shorter bands keep them all busy.
    if (threads > 2) bands = std::max(bands, std::min(ceil_div(4 * threads, matrix.panels()), rows / (2 * kTileRows)));
    passes = ceil_div(matrix.groups(), kPassGroups);
    task_panels = tile_panels = rows <= kFewRows && !is_integer(matrix.format) ? kFewRowsPanels : 1;
    if (ceil_div(rows, bands) * row_bytes() > kCachedInputBytes)
      task_panels = std::clamp(bands * matrix.panels() / (12 * threads), 1, kTaskPanels);
    columns = ceil_div(matrix.panels(), task_panels);
  }

  int tasks() const { return bands * columns; }
  size_t row_bytes() const { return size_t(matrix.groups()) * kernels.input_bytes; }
  int first_panel(int task) const { return task % columns * task_panels; }
  int first_group(int pass) const { return matrix.groups() * pass / passes; }

  Band band(int index) const {
    int first = int64_t(rows) * index / bands;
    return Band(first, int64_t(rows) * (index + 1) / bands - first, kernels.follower_rows);
  }

  // The bytes that a pass reads: exactly, or for a compressed panel nearly.
  std::pair<const char*, size_t> stretch(int panel, int pass) const {
    const char* start = matrix.starts[panel];
    uint32_t per_group = ceil_div(uint32_t(matrix.starts[panel + 1] - start), matrix.groups());
    int first = first_group(pass);
    return {start + size_t(first) * per_group, (first_group(pass + 1) - first) * per_group};
  }
};

// The scale also covers the sum of each pair, which keeps vpmaddubsw from saturating.
void quantize_group(const float* x, int offset, InputGroup& out) {
  constexpr int kVectors = kGroup / kLanes;
  // Sizes compare as integers, so that a NaN wins and reaches the logits.
  I sizes = {}, sum = {};
  UNROLL for (int i = 0; i < kVectors; ++i) {
    F values = load<F>(x + i * kLanes);
    sizes = max(sizes, max(I(abs(values)), I(abs(values + exchange<1>(values)))));
  }
  float size = std::bit_cast<float>(largest(sizes)), inverse = size > 0x1p-100f ? 127 / size : 0;
  UNROLL for (int i = 0; i < kVectors; ++i) {
    U rounded = U(load<F>(x + i * kLanes) * inverse + kRounder);
    I levels = I(rounded << 24) >> 24;
    store_bytes(out.levels + i * kLanes, levels);
    sum += levels;
  }
  out.scale = size * (1.0f / 127);
  out.correction = -offset * total(sum);
}

// Writes a padded row into its place among the `height` rows of a tile.
void interleave(const float* x, const Matrix& matrix, char* tile, int row, int height) {
  int width = matrix.groups() * kGroup;
  if (is_integer(matrix.format)) {
    int offset = matrix.format == Format::kInt8 ? kInt8Offset : kInt4Offset;
    auto* out = reinterpret_cast<InputGroup*>(tile) + row;
    for (int k = 0; k < width; k += kGroup, out += height) quantize_group(x + k, offset, *out);
    return;
  }
  bool pairs = in_pairs(matrix.format), rounds = is_bfloat16(matrix.format);
  size_t bytes = pairs ? 8 : 16;
  char* out = tile + row * bytes;
  for (int k = 0; k < width; k += kLanes) {
    F values = load<F>(x + k);
    if (rounds) values = round_to_bfloat16(values);
    if (pairs) {
      using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
      auto narrow = std::bit_cast<std::array<uint64_t, kLanes / kBlock>>(__builtin_convertvector(U(values) >> 16, Halves));
      UNROLL for (uint64_t block : narrow) store(out, block), out += height * bytes;
    } else {
      if (rounds) values = exchange<1>(values);
      UNROLL for (int i = 0; i < kLanes; i += kBlock)
        memcpy(out, reinterpret_cast<char*>(&values) + 4 * i, 16), out += height * bytes;
    }
  }
}

// Gives the input row padded with zeros and normed, in `spare` if that changes it.
const float* input_row(const Linear& op, int row, float* spare) {
  int width = op.input.width, padded = round_up(width, kGroup);
  const float* x = op.input.row(row);
  if (width != padded) {
    std::fill(std::copy_n(x, width, spare), spare + padded, 0.0f);
    x = spare;
  }
  if (op.norm.empty()) return x;
  RowSum squares;
  for (int k = 0; k < padded; k += kSumLanes) {
    UNROLL for (int i = 0; i < kSumVectors; ++i) {
      F values = load<F>(x + k + i * kLanes);
      squares.part[i] = fma(values, values, squares.part[i]);
    }
  }
  float scale = 1 / std::sqrt(squares.total() / width + op.epsilon);
  for (int k = 0; k < padded; k += kLanes) store(spare + k, load<F>(x + k) * scale * load<F>(&op.norm[k]));
  return spare;
}

void prepare_inputs(const Linear& op, Device& device, const Split& split, char* inputs) {
  auto prepare = [&](const Band& band, int tile, int thread) {
    float* spare = device.local[thread].get<float>(op.matrix->groups() * kGroup);
    int first = band.first + band.start(tile), height = band.start(tile + 1) - band.start(tile);
    for (int r = 0; r < height; ++r)
      interleave(input_row(op, first + r, spare), *op.matrix, inputs + first * split.row_bytes(), r, height);
  };
  int most = Band(0, ceil_div(split.rows, split.bands), split.kernels.follower_rows).followers + 1;
  device.pool.run(split.bands * most, [&](int task, int thread) {
    if (Band band = split.band(task / most); task % most <= band.followers) prepare(band, task % most, thread);
  });
}

void finish(const Linear& op, const F* sums, int panel, int first_row, int rows) {
  const Matrix& matrix = *op.matrix;
  const float* bias = matrix.bias.empty() ? nullptr : &matrix.bias[size_t(panel) * kPanel];
  int column = panel * (matrix.gated ? kLanes : kPanel);
  size_t stride = Tensor::stride(op.output.width);
  float* out = op.output.row(first_row) + column;
  const float* residual = op.residual.data ? op.residual.row(first_row) + column : nullptr;
  for (int r = 0; r < rows; ++r) {
    F left = sums[2 * r], right = sums[2 * r + 1];
    if (bias) left += load<F>(bias), right += load<F>(bias + kLanes);
    if (matrix.gated) left = silu(left) * right;
    store(out + r * stride, residual ? left + load<F>(residual + r * stride) : left);
    if (!matrix.gated) store(out + r * stride + kLanes, residual ? right + load<F>(residual + r * stride + kLanes) : right);
  }
}

// Starts on the lines that `finish` will touch, which are far apart.
void prefetch_outputs(const Linear& op, int panel, int first_row, int rows) {
  int width = op.matrix->gated ? kLanes : kPanel;
  for (int r = first_row; r < first_row + rows; ++r) {
    for (int column = panel * width; column < (panel + 1) * width; column += kLineBytes / 4) {
      prefetch(op.output.row(r) + column);
      if (op.residual.data) prefetch(op.residual.row(r) + column);
    }
  }
}

// `after` and `after_task` say what this thread expects to run next.
void run_task(const Linear& op, const Split& split, int task, const Split& after, int after_task, const char* inputs,
              Scratch& scratch) {
  const Matrix& matrix = *op.matrix;
  const Kernels& kernels = split.kernels;
  Band band = split.band(task / split.columns);
  int starts[kBandRows / kLeadRows + 2];
  for (int tile = 0; tile <= band.followers + 1; ++tile) starts[tile] = band.start(tile);
  int first = split.first_panel(task), panels = std::min(split.task_panels, matrix.panels() - first);
  constexpr int kUnpackedVectors = 2 * kGroup * kPassGroups;
  F *unpacked = scratch.get<F>(kUnpackedVectors + panels * 2 * band.rows), *sums = unpacked + kUnpackedVectors;
  Cursor cursors[kTaskPanels];
  for (int p = 0; p < panels; ++p) cursors[p] = Cursor(matrix.starts[first + p], matrix.format);
  int prefetches = kernels.leader_prefetches + band.followers * kernels.follower_prefetches;
  size_t row_bytes = split.row_bytes();

  for (int index = 0; index < split.passes; ++index) {
    int group = split.first_group(index), groups = split.first_group(index + 1) - group;
    bool last = index + 1 == split.passes;
    // Each pass prefetches the next at an even pace, so memory stays busy while the tiles compute.
    for (int p = 0; p < panels; ++p) {
      int later = std::min(after.first_panel(after_task) + p, after.matrix.panels() - 1);
      auto [start, bytes] = last ? after.stretch(later, 0) : split.stretch(first + p, index + 1);
      cursors[p].ahead = start;
      cursors[p].ahead_step = ceil_div(uint32_t(bytes), groups * prefetches);
    }
    for (int p = 0; p < panels; p += split.tile_panels) {
      const char* shared = is_integer(matrix.format) ? cursors[p].at : reinterpret_cast<char*>(unpacked);
      for (int tile = 0; tile <= band.followers; ++tile) {
        int row = starts[tile], height = starts[tile + 1] - row;
        Pass pass = {.inputs = inputs + (band.first + row) * row_bytes + group * height * kernels.input_bytes,
                     .groups = groups,
                     .sums = sums + 2 * (p * band.rows + row),
                     .stride = 2 * band.rows,
                     .fresh = index == 0,
                     .unpacked = unpacked};
        if (last && band.rows > 2 * kTileRows) prefetch_outputs(op, first + p, band.first + row, height);
        if (tile == 0) {
          kernels.leaders[height - 1](cursors + p, pass);
        } else {
          const char* resume = std::exchange(cursors[p].at, shared);
          kernels.followers[height - 1](cursors + p, pass);
          cursors[p].at = resume;
        }
        if (last)
          for (int i = 0; i < split.tile_panels; ++i)
            finish(op, pass.sums + i * pass.stride, first + p + i, band.first + row, height);
      }
    }
  }
}

template <Format format>
void copy_lane(const Matrix& matrix, int panel, int side, int lane, float* to) {
  if constexpr (is_integer(format)) {
    const char* at = matrix.starts[panel] + 4 * lane;
    for (int group = 0; group < matrix.groups(); ++group, at += group_bytes(format)) {
      float scale = std::bit_cast<float>(uint32_t(load<uint16_t>(at + 2 * side)) << 16);
      for (int k = 0; k < kGroup; ++k) {
        int level = format == Format::kInt8
                        ? int8_t(at[(1 + k / 4 * 2 + side) * kVectorBytes + k % 4] - kInt8Offset)
                        : (at[(1 + k / 4) * kVectorBytes + k % 4] >> 4 * side & 15) - kInt4Offset;
        *to++ = level * scale;
      }
    }
  } else {
    Reader<format> reader;
    reader.open(Cursor(matrix.starts[panel], format));
    for (int k = 0; k < matrix.groups() * kGroup; k += kBlock)
      reader.template block<true>(
          [&](int step, F left, F right) { to[k + (step ^ is_bfloat16(format))] = (side ? right : left)[lane]; });
  }
}

}  // namespace

void Linear::run(Device& device, int rows) const {
  if (!rows) return;
  Pool& pool = device.pool;
  Split split(*matrix, rows, pool.threads()), following(next ? *next : *matrix, rows, pool.threads());
  char* inputs = device.shared.get(rows * split.row_bytes());
  prepare_inputs(*this, device, split, inputs);
  pool.run(split.tasks(), [&](int task, int thread) {
    bool goes_on = task >= pool.first_task(split.tasks(), thread) && task + 1 < pool.first_task(split.tasks(), thread + 1);
    if (goes_on) run_task(*this, split, task, split, task + 1, inputs, device.local[thread]);
    else run_task(*this, split, task, following, pool.first_task(following.tasks(), thread), inputs, device.local[thread]);
  });
}

void copy_output(const Matrix& matrix, int output, float* to) {
  constexpr decltype(&copy_lane<Format::kInt8>) kCopiers[] = {
      copy_lane<Format::kFloat32>,    copy_lane<Format::kFloat16>, copy_lane<Format::kBfloat16>,
      copy_lane<Format::kCompressed>, copy_lane<Format::kInt8>,    copy_lane<Format::kInt4>};
  kCopiers[int(matrix.format)](matrix, output / kPanel, output / kLanes % 2, output % kLanes, to);
}

}  // namespace isoserve

// Divides matmuls among threads and tiles. The inputs are first normed and interleaved as the tiles read them.
// Each task then multiplies a band of rows by some panels of the matrix, in passes over the inputs that are sized
// for the processor's caches. An output's sum is one chain of FMAs in a fixed order, which a pass only pauses, so
// none of these choices changes a bit.
#include "linear.h"

#include <unistd.h>

#include "block_tiles.h"

namespace isoserve {
namespace {

// The groups of inputs in one pass. Unpacked, a short pass fills half of a 32 KB first-level cache. Past a few tiles
// it is better to stream a long one from the second level, and pause the chains less often.
constexpr int kShortPass = 16384 / (kGroup * kPanel * 4), kLongPass = 20, kShortPassRows = 32;
// A task reuses each unpacked weight for up to this many rows, and each input for up to kColumnPanels.
constexpr int kBandRows = 128, kColumnPanels = 256 / kPanel;

// Preparing fewer inputs than this takes less time than handing them to another thread.
constexpr int kLeastTaskInputs = 8192;

// Inputs up to this size stay in the second-level cache from one task to the next.
const size_t kCachedInputBytes = [] {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return std::max(sysconf(_SC_LEVEL2_CACHE_SIZE), 512l << 10) * 5 / 8;
#else
  return 512 << 10;
#endif
}();

// One format's tile kernels, by height. A leading tile unpacks the weights, and the following tiles reuse them.
struct Kernels {
  const TileKernel *leaders, *followers;
  int alone_rows, follower_rows, leader_prefetches, follower_prefetches;  // The prefetches are per group.
  int input_bytes;                                                        // For one group of one row.
  // A pass counts in units of this many groups. They are long groups in the format that has those.
  int pass_unit = 1;
};

template <Format format, int Count, bool Leads>
constexpr auto kFloatTiles = for_each_height<Count>([]<int Rows>() { return &float_tile<format, Rows, Leads>; });

template <Format format>
constexpr auto kIntegerTiles = for_each_height<kLeadRows>([]<int Rows>() { return &integer_tile<format, Rows>; });

template <Format format>
constexpr auto kBlockTiles = for_each_height<kLeadRows>([]<int Rows>() { return &block_tile<format, Rows>; });

constexpr auto kHadamardTiles = for_each_height<kLeadRows>([]<int Rows>() { return &hadamard_tile<Rows>; });

template <Format format>
constexpr Kernels kernels_for() {
  if constexpr (format == Format::kHadamard) {
    constexpr int kLines = group_bytes(format) / kLineBytes, kInputBytes = sizeof(LongInputGroup) / kLongGroups;
    auto* tiles = kHadamardTiles.data();
    return {tiles, tiles, kLeadRows, kLeadRows, kLines, kLines, kInputBytes, kLongGroups};
  } else if constexpr (is_block(format)) {
    auto* tiles = kBlockTiles<format>.data();
    return {tiles, tiles, kLeadRows, kLeadRows, kBlockLines<format>, kBlockLines<format>, sizeof(BlockInputGroup)};
  } else if constexpr (is_integer(format)) {
    auto* tiles = kIntegerTiles<format>.data();
    return {tiles, tiles, kLeadRows, kLeadRows, kIntegerLines<format>, kIntegerLines<format>, sizeof(InputGroup)};
  } else {
    constexpr int kBlocks = kGroup / kBlock;
    constexpr Format kUnpacked = in_pairs(format) ? Format::kBfloat16 : Format::kFloat32;
    // Scales take registers of their own.
    constexpr int kAlone = is_scaled_float(format) ? kLeadRows : kAloneRows;
    return {kFloatTiles<format, kAlone, true>.data(),
            kFloatTiles<kUnpacked, kTileRows, false>.data(),
            kAlone,
            kTileRows,
            kBlocks * Reader<format>::kLines,
            kBlocks * kFollowerLines,
            kBlocks * Reader<format>::kSteps * 4};
  }
}

// Returns {make<format>()...} for every format, to be indexed by the format.
template <class Make>
constexpr auto for_each_format(Make make) {
  return for_each_height<int(Format::kBlockFp4Halves) + 1>(
      [&]<int Number>() { return make.template operator()<Format(Number - 1)>(); });
}

constexpr auto kKernels = for_each_format([]<Format format>() { return kernels_for<format>(); });

// How one matmul is cut up. A column is a run of panels that go through each pass together, and a task is a
// band of rows by a run of columns.
struct Partition {
  const Kernels& kernels;
  int padded_groups;
  size_t row_bytes;
  int bands, tile_panels, column_panels, columns, task_columns = 1, band_tasks, pass_groups;
  unsigned group_bytes;

  Partition(const Matrix& matrix, int rows, int threads)
      : kernels(kKernels[int(matrix.format)]),
        padded_groups(round_up(matrix.groups(), kernels.pass_unit)),
        row_bytes(size_t(padded_groups) * kernels.input_bytes) {
    // With many threads, shorter bands keep them all busy.
    bands =
        std::max(ceil_div(rows, kBandRows), std::min(ceil_div(4 * threads, matrix.panels()), rows / (2 * kTileRows)));
    column_panels = tile_panels = rows <= kFewRows && !is_integer(matrix.format) ? kFewRowsPanels : 1;
    bool cached = tile_panels > 1 || ceil_div(rows, bands) * row_bytes <= kCachedInputBytes;
    if (!cached) column_panels = std::clamp(bands * matrix.panels() / (12 * threads), 1, kColumnPanels);
    columns = ceil_div(matrix.panels(), column_panels);
    // A few rows finish a column so soon that claiming each one would show.
    if (rows <= kTileRows) task_columns = std::clamp(columns / (12 * threads), 1, 8);
    band_tasks = ceil_div(columns, task_columns);
    group_bytes = ceil_div(matrix.bytes(), size_t(matrix.panels()) * matrix.groups());
    pass_groups = rows <= kShortPassRows || !cached ? kShortPass
                                                    : ceil_div(matrix.groups(), ceil_div(matrix.groups(), kLongPass));
    pass_groups *= kernels.pass_unit;
  }

  int tasks() const { return bands * band_tasks; }
  int first_panel(int task) const { return (bands > 1 ? task % band_tasks : task) * task_columns * column_panels; }
};

// The rows of each band, cut into a leading tile and followers of nearly equal height.
struct Tiling {
  // Each tile's first row, and each band's first tile. Both end with their totals.
  std::vector<int> tiles, bands;

  Tiling(const Partition& partition, int rows) {
    bands.reserve(partition.bands + 1), tiles.reserve(partition.bands + rows / kSharingRows + 1);
    for (int band = 0; band < partition.bands; ++band) {
      int first = part_start(rows, band, partition.bands), count = part_start(rows, band + 1, partition.bands) - first;
      int followers =
          count <= partition.kernels.alone_rows ? 0 : ceil_div(count - kLeadRows, partition.kernels.follower_rows);
      int lead = std::min(kLeadRows, ceil_div(count, followers + 1));
      bands.push_back(int(tiles.size()));
      tiles.push_back(first);
      for (int i = 0; i < followers; ++i) tiles.push_back(first + lead + (count - lead) * i / followers);
    }
    bands.push_back(int(tiles.size()));
    tiles.push_back(rows);
  }
};

// Rounds a group of inputs into `out`'s levels and scale, and returns the sum of the levels in each half. The scale
// also covers the sum of each pair, which keeps vpmaddubsw from saturating.
template <class Group>
INLINE std::array<I, 2> round_group(const float* x, Group& out) {
  constexpr int kVectors = kGroup / kLanes;
  // Magnitudes compare as integers, so that a NaN wins and reaches the logits.
  I sizes = {};
  std::array<I, 2> sums = {};
  UNROLL for (int i = 0; i < kVectors; ++i) {
    F values = load<F>(x + i * kLanes);
    sizes = max(sizes, max(I(abs(values)), I(abs(values + exchange<1>(values)))));
  }
  float size = std::bit_cast<float>(largest(sizes)), inverse = size > 0x1p-100f ? 127 / size : 0;
  UNROLL for (int i = 0; i < kVectors; ++i) {
    U rounded = U(load<F>(x + i * kLanes) * inverse + kRounder);
    I levels = I(rounded << 24) >> 24;
    store_bytes(out.levels + i * kLanes, levels);
    sums[2 * i / kVectors] += levels;
  }
  out.scale = size * (1.0f / 127);
  return sums;
}

void quantize_group(const float* x, Format format, InputGroup& out) {
  auto [first, second] = round_group(x, out);
  if (format != Format::kInt4) out.correction = -kInt8Offset * total(first + second);
  else out.negated_sum = float(-total(first + second));
}

void quantize_group(const float* x, Format format, BlockInputGroup& out) {
  auto [first, second] = round_group(x, out);
  if (has_byte_levels(format)) out.correction = -kInt8Offset * total(first + second);
  else if (!has_halves(format)) out.negated_sums[0] = float(-total(first + second)) * out.scale;
  else out.negated_sums[0] = float(-total(first)) * out.scale, out.negated_sums[1] = float(-total(second)) * out.scale;
}

// Writes the inputs [first, end) of a padded row into their places among the `height` rows of a tile. `first` is the
// start of a long group.
void interleave(const float* x, int first, int end, const Matrix& matrix, char* tile, int row, int height) {
  if (matrix.format == Format::kHadamard) {
    constexpr auto kQuantizers =
        for_each_height<kLongGroups>([]<int Groups>() { return &quantize_long_group<Groups * kGroup>; });
    auto* out = reinterpret_cast<LongInputGroup*>(tile) + first / kLongGroup * height + row;
    for (int k = first; k < end; k += kLongGroup, out += height)
      kQuantizers[std::min(kLongGroup, end - k) / kGroup - 1](x + k, *out);
    return;
  }
  auto quantize_groups = [&](auto* out) {
    out += first / kGroup * height + row;
    for (int k = first; k < end; k += kGroup, out += height) quantize_group(x + k, matrix.format, *out);
  };
  if (is_block(matrix.format)) return quantize_groups(reinterpret_cast<BlockInputGroup*>(tile));
  if (is_integer(matrix.format)) return quantize_groups(reinterpret_cast<InputGroup*>(tile));
  bool pairs = in_pairs(matrix.format), rounds = is_bfloat16(matrix.format);
  size_t bytes = pairs ? 8 : 16;
  char* out = tile + (first / kBlock * height + row) * bytes;
  for (int k = first; k < end; k += kLanes) {
    F values = load<F>(x + k);
    if (rounds) values = round_to_bfloat16(values);
    if (pairs) {
      using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
      auto narrow =
          std::bit_cast<std::array<uint64_t, kLanes / kBlock>>(__builtin_convertvector(U(values) >> 16, Halves));
      UNROLL for (uint64_t block : narrow)
        store(out, block), out += height * bytes;
    } else {
      if (rounds) values = exchange<1>(values);
      UNROLL for (int i = 0; i < kLanes; i += kBlock)
        memcpy(out, reinterpret_cast<char*>(&values) + 4 * i, 16), out += height * bytes;
    }
  }
}

// Returns an input row, normed and in the order of the matrix's columns. `spare` holds two padded rows.
const float* input_row(const Matmul& op, int row, float* spare) {
  const float* x = op.norm->apply(op.input.row(op.input_rows ? op.input_rows[row] : row), op.input.width, spare);
  const std::vector<int>& order = op.matrix->order;
  if (order.empty()) return x;
  int padded = round_up(op.input.width, kGroup);
  for (int k = 0; k < padded; ++k) spare[padded + k] = k < op.input.width ? x[order[k]] : 0;
  return spare + padded;
}

// Applies the bias, the adapter, the activation and the residual to a tile's sums, and stores them.
void epilogue(const Matmul& op, const F* sums, int panel, int first_row, int rows) {
  const Matrix& matrix = *op.matrix;
  const float* bias = matrix.bias.empty() ? nullptr : &matrix.bias[size_t(panel) * kPanel];
  Activation gate = matrix.gate, activation = matrix.activation;
  int width = matrix.gated() ? kLanes : kPanel, column = panel * width,
      count = std::min(width, matrix.outputs - column);
  if (count <= 0) return;
  size_t stride = op.output.stride, residual_stride = op.residual.stride;
  float* out = op.output.row(first_row) + column;
  const float* residual = op.residual.data ? op.residual.row(first_row) + column : nullptr;
  const float* const* additions = op.additions ? op.additions + first_row : nullptr;
  for (int r = 0; r < rows; ++r, out += stride) {
    F left = sums[2 * r], right = sums[2 * r + 1];
    if (bias) left += load<F>(bias), right += load<F>(bias + kLanes);
    if (additions && additions[r])
      left += load<F>(additions[r] + column),
          right += load<F>(additions[r] + column + (matrix.gated() ? matrix.outputs : kLanes));
    if (gate != Activation::kNone) left = apply_gate(gate, left, right);
    else if (activation != Activation::kNone) left = activate(activation, left), right = activate(activation, right);
    if (residual)
      left += load<F>(residual + r * residual_stride), right += load<F>(residual + r * residual_stride + kLanes);
    if (count == width) {
      store(out, left);
      if (gate == Activation::kNone) store(out + kLanes, right);
    } else {
      // The columns beyond may be another matmul's.
      F both[] = {left, right};
      memcpy(out, both, count * sizeof(float));
    }
  }
}

// Prefetches the cache lines that `epilogue` will touch, which are far apart.
void prefetch_outputs(const Matmul& op, int panel, int first_row, int rows) {
  int width = op.matrix->gated() ? kLanes : kPanel;
  for (int r = first_row; r < first_row + rows; ++r) {
    for (int column = panel * width; column < (panel + 1) * width; column += kLineBytes / 4) {
      prefetch(op.output.row(r) + column);
      if (op.residual.data) prefetch(op.residual.row(r) + column);
    }
  }
}

// `tiles` holds the first row of each of the band's tiles, then its end. `upcoming` holds the starts of the
// panels that this thread expects to read next.
void run_column(const Matmul& op, const Partition& partition, std::span<const int> tiles, int first_panel,
                std::span<const char* const> upcoming, size_t ahead_step, const char* inputs, Scratch& scratch) {
  const Matrix& matrix = *op.matrix;
  const Kernels& kernels = partition.kernels;
  int panels = std::min(partition.column_panels, matrix.panels() - first_panel), all_groups = partition.padded_groups;
  int rows = tiles.back() - tiles.front(), followers = int(tiles.size()) - 2;
  int pass_groups = partition.pass_groups, unpacked_vectors = 2 * kGroup * pass_groups;
  F *unpacked = scratch.get<F>(unpacked_vectors + panels * 2 * rows), *sums = unpacked + unpacked_vectors;

  Cursor cursors[kColumnPanels];
  for (int p = 0; p < panels; ++p) {
    cursors[p] = Cursor(matrix.starts[first_panel + p], matrix.format);
    cursors[p].ahead_step = ahead_step;
  }
  // The first pass takes the remainder, or all but the last pass if nothing has to stay in the cache.
  int groups = !followers && (rows < kSharingRows || rows > kLeadRows) && all_groups > pass_groups
                   ? all_groups - pass_groups
                   : (all_groups - 1) % pass_groups + 1;
  for (int group = 0; group < all_groups; group += std::exchange(groups, pass_groups)) {
    bool last = group + groups == all_groups;
    for (int p = 0; p < panels; ++p)
      cursors[p].ahead = last ? upcoming[std::min<size_t>(p, upcoming.size() - 1)]
                              : cursors[p].at + pass_groups * partition.group_bytes;
    for (int p = 0; p < panels; p += partition.tile_panels) {
      const char *at = cursors[p].at, *mark = cursors[p].mark, *entry = cursors[p].entry;
      for (int tile = 0; tile <= followers; ++tile) {
        int row = tiles[tile], height = tiles[tile + 1] - row;
        Pass pass = {.coding = &matrix,
                     .inputs = inputs + row * partition.row_bytes + group * height * kernels.input_bytes,
                     .groups = std::min(groups, matrix.groups() - group),
                     .sums = sums + 2 * (p * rows + row - tiles[0]),
                     .stride = 2 * rows,
                     .fresh = group == 0,
                     .unpacked = unpacked};
        if (last && rows > kFewRows) prefetch_outputs(op, first_panel + p, row, height);
        if (tile == 0) {
          kernels.leaders[height - 1](cursors + p, pass);
        } else if (is_integer(matrix.format)) {
          cursors[p].at = at, cursors[p].mark = mark, cursors[p].entry = entry;
          kernels.followers[height - 1](cursors + p, pass);
        } else {
          const char* resume = std::exchange(cursors[p].at, reinterpret_cast<char*>(unpacked));
          kernels.followers[height - 1](cursors + p, pass);
          cursors[p].at = resume;
        }
        for (int i = 0; last && i < partition.tile_panels; ++i)
          epilogue(op, pass.sums + i * pass.stride, first_panel + p + i, row, height);
      }
    }
  }
}

template <Format format>
void copy_lane(const Matrix& matrix, int panel, int side, int lane, float* to) {
  if constexpr (is_block(format)) {
    copy_block_lane<format>(matrix, panel, side, lane, to);
  } else if constexpr (is_integer(format)) {
    Cursor cursor(matrix.starts[panel], format);
    for (int group = 0; group < matrix.groups(); ++group, cursor.at += group_bytes(format)) {
      if (cursor.at == cursor.mark) cursor.advance_scales(matrix.scale_bytes(), matrix.bytes_per_scale());
      auto [scales, zeros] = read_group_scales<format>(cursor.entry, matrix.scale_bytes());
      const char* at = cursor.at + 4 * lane;
      for (int k = 0; k < kGroup; ++k) {
        int code = has_nibbles(format) ? at[k / 4 * kVectorBytes + k % 4] >> 4 * side & 15
                                       : at[(k / 4 * 2 + side) * kVectorBytes + k % 4];
        float level = format == Format::kInt4
                          ? code - zeros[side][lane]
                          : int8_t((has_table(format) ? matrix.int_table[code] : code) - kInt8Offset);
        *to++ = level * scales[side][lane];
      }
    }
  } else {
    Reader<format> reader;
    reader.open(Cursor(matrix.starts[panel], format), matrix);
    for (int k = 0; k < matrix.groups() * kGroup; k += kBlock)
      reader.template block<true>(
          [&](int step, F left, F right) { to[k + (step ^ is_bfloat16(format))] = (side ? right : left)[lane]; });
  }
}

// A matmul's place in a job.
struct Plan {
  const Matmul& op;
  Partition partition;
  Tiling tiling;
  // Each tile's inputs are prepared by this many tasks, which divide its columns.
  int input_parts;
  int first_input_task, first_task;
  size_t first_input;
};

// Returns the plan that holds one of a job's tasks.
template <int Plan::* First>
const Plan& plan_of(const std::vector<Plan>& plans, int index) {
  return *(std::ranges::upper_bound(plans, index, {}, First) - 1);
}

void prepare_inputs(const Plan& plan, int task, char* inputs, Scratch& scratch) {
  const Matrix& matrix = *plan.op.matrix;
  int tile = task / plan.input_parts, part = task % plan.input_parts, width = matrix.groups() * kGroup;
  int first_row = plan.tiling.tiles[tile], height = plan.tiling.tiles[tile + 1] - first_row;
  auto column = [&](int index) {
    return std::min(width, part_start(ceil_div(width, kLongGroup), index, plan.input_parts) * kLongGroup);
  };
  float* spare = scratch.get<float>(2 * width);
  for (int r = 0; r < height; ++r)
    interleave(input_row(plan.op, first_row + r, spare), column(part), column(part + 1), matrix,
               inputs + plan.first_input + first_row * plan.partition.row_bytes, r, height);
}

void run_task(const Plan& plan, int task, std::span<const char* const> upcoming, const char* inputs, Scratch& scratch) {
  const Partition& partition = plan.partition;
  const Matrix& matrix = *plan.op.matrix;
  int band = partition.bands > 1 ? task / partition.band_tasks : 0;
  const auto& [all_tiles, bands] = plan.tiling;
  std::span tiles(all_tiles.data() + bands[band], all_tiles.data() + bands[band + 1] + 1);
  // The tiles of a pass share out the prefetching, so memory stays busy while they compute.
  unsigned prefetches =
      partition.kernels.leader_prefetches + (tiles.size() - 2) * partition.kernels.follower_prefetches;
  size_t ahead_step = (partition.group_bytes + prefetches / 2) / prefetches;
  int panel = partition.first_panel(task),
      end = std::min(panel + partition.task_columns * partition.column_panels, matrix.panels());
  prefetch(matrix.starts.data() + end + kLineBytes / sizeof(char*));
  for (int later; panel < end; panel = later) {
    later = panel + partition.column_panels;
    run_column(plan.op, partition, tiles, panel, later < end ? std::span(matrix.starts).subspan(later) : upcoming,
               ahead_step, inputs + plan.first_input, scratch);
  }
}

}  // namespace

void run_matmuls(Device& device, std::span<const Matmul> matmuls, const Matrix& next) {
  if (matmuls.empty()) return;
  Pool& pool = device.pool;
  std::vector<Plan> plans;
  plans.reserve(matmuls.size());
  int input_tasks = 0, tasks = 0, threads = ceil_div(pool.threads(), matmuls.size());
  size_t input_bytes = 0;
  for (const Matmul& op : matmuls) {
    if (!op.rows) continue;
    Partition partition(*op.matrix, op.rows, threads);
    Tiling tiling(partition, op.rows);
    int tiles = int(tiling.tiles.size()) - 1;
    int input_parts = std::max(1, std::min(threads / tiles, op.rows / tiles * op.matrix->inputs / kLeastTaskInputs));
    plans.push_back({op, partition, std::move(tiling), input_parts, input_tasks, tasks, input_bytes});
    input_tasks += tiles * input_parts, tasks += partition.tasks();
    input_bytes += round_up(op.rows * partition.row_bytes, kLineBytes);
  }
  if (plans.empty()) return;
  const std::vector<float>& norm = matmuls[0].norm->weights;
  for (size_t i = 0; i < norm.size(); i += kLineBytes / sizeof(float)) prefetch(&norm[i]);
  char* inputs = device.shared.get(input_bytes);
  pool.run(input_tasks, [&](int task, int thread) {
    const Plan& plan = plan_of<&Plan::first_input_task>(plans, task);
    prepare_inputs(plan, task - plan.first_input_task, inputs, device.local[thread]);
  });
  Partition following(next, plans[0].op.rows, pool.threads());
  pool.run(tasks, [&](int task, int thread) {
    std::span<const char* const> upcoming;
    if (task >= pool.first_task(tasks, thread) && task + 1 < pool.first_task(tasks, thread + 1)) {
      const Plan& later = plan_of<&Plan::first_task>(plans, task + 1);
      upcoming = std::span(later.op.matrix->starts).subspan(later.partition.first_panel(task + 1 - later.first_task));
    } else {
      upcoming = std::span(next.starts).subspan(following.first_panel(pool.first_task(following.tasks(), thread)));
    }
    const Plan& plan = plan_of<&Plan::first_task>(plans, task);
    run_task(plan, task - plan.first_task, upcoming, inputs, device.local[thread]);
  });
}

void copy_output(const Matrix& matrix, int output, float* to) {
  constexpr auto kCopiers = for_each_format([]<Format format>() { return &copy_lane<format>; });
  kCopiers[int(matrix.format)](matrix, output / kPanel, output / kLanes % 2, output % kLanes, to);
}

}  // namespace isoserve

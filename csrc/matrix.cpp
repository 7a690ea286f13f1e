// Packs a checkpoint's rows into the panels that matrix.h describes. The thread pool packs a batch of panels at a time.
#include "matrix.h"

#include <unistd.h>

#include "blocks.h"
#include "quantize.h"

namespace isoserve {
namespace {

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
    row.data = out, row.dtype = dtype;
    spare += round_up(panel.inputs, kGroup);
  }
}

// Transposes one cache line of each row, as 32-bit words. The rows must all have data.
INLINE void transpose_line(const PanelRows& panel, size_t offset, char* out) {
  for (int side = 0; side < 2; ++side) {
    for (int at = 0; at < kLineBytes; at += kVectorBytes) {
      F block[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        const char* from = panel.rows[side * kLanes + i].data + offset + at;
        block[i] = load<F>(from), prefetch(from + 8 * kLineBytes);
      }
      isoserve::transpose(block);
      UNROLL for (int i = 0; i < kLanes; ++i)
        store(out + at * kPanel + (2 * i + side) * kVectorBytes, block[i]);
    }
  }
}

// out[k][lane] = element k of the lane's row, padded with zeros to whole groups and cache lines.
template <class T>
void transpose(const PanelRows& panel, int element_bits, T* out) {
  int bytes = ceil_div(panel.inputs * element_bits, 8), whole = bytes / sizeof(T);
  int count = round_up(panel.inputs, kGroup) * element_bits / 8 / sizeof(T);
  constexpr int kRun = kLineBytes / sizeof(T);
  int first = 0;
  if (sizeof(T) == 4 && std::ranges::all_of(panel.rows, &Source::data))
    for (; first + kRun <= whole; first += kRun)
      transpose_line(panel, first * sizeof(T), reinterpret_cast<char*>(out + first * kPanel));
  for (; first < count; first += kRun) {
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
      UNROLL for (int k = 0; k < kRun; ++k)
        out[(first + k) * kPanel + lane] = run[k];
    }
  }
}

constexpr int kPlainBytes = 4 * kVectorBytes;

// Finds the 16 commonest high bytes, from a quarter of the weights.
void choose_high_bytes(const char* plain, int blocks, uint8_t* high_bytes) {
  // There are several histograms, so that a run of equal bytes doesn't wait on one counter.
  constexpr int kHistograms = 8;
  uint32_t counts[kHistograms][256] = {}, order[256];
  for (const char* end = plain + blocks * kPlainBytes; plain != end; plain += 8 * kHistograms) UNROLL
    for (int i = 0; i < kHistograms; ++i) ++counts[i][uint8_t(plain[8 * i + 1 + i % 4 * 2])];
  for (int byte = 0; byte < 256; ++byte) {
    uint32_t count = 0;
    UNROLL for (auto& histogram : counts)
      count += histogram[byte];
    order[byte] = count << 8 | byte;
  }
  std::nth_element(order, order + 16, order + 256, std::greater());
  std::copy_n(order, 16, high_bytes);
}

// Gives the index of each byte among 16 high bytes, or 0 for another byte. Those 16 have few different high nibbles,
// so it takes one lookup of the low nibble for each.
struct Encoder {
  int count = 0;
  Bytes high_nibbles[16], codes[16];

  explicit Encoder(const uint8_t* high_bytes) {
    uint8_t by_byte[256] = {};
    unsigned used = 0;
    for (int code = 1; code < 16; ++code) by_byte[high_bytes[code]] = code, used |= 1 << (high_bytes[code] >> 4);
    for (int nibble = 0; nibble < 16; ++nibble)
      if (used >> nibble & 1)
        high_nibbles[count] = Bytes{} + uint8_t(nibble << 4), codes[count++] = load_table(by_byte + 16 * nibble);
  }

  INLINE Bytes operator()(Bytes bytes) const {
    Bytes result = {};
    for (int i = 0; i < count; ++i) result |= lookup(codes[i], bytes & 15) & Bytes((bytes & 0xf0) == high_nibbles[i]);
    return result;
  }
};

size_t compress(const char* plain, int blocks, char* out, char* spare) {
  CompressedHeader header;
  choose_high_bytes(plain, blocks, header.high_bytes);
  Encoder encode(header.high_bytes);
  Bytes table = load_table(header.high_bytes);

  std::vector<uint32_t> plain_blocks;
  char* at = spare;
  for (int block = 0; block < blocks; ++block, plain += kPlainBytes) {
    Bytes low[2], codes[2], wrong = {};
    UNROLL for (int half = 0; half < 2; ++half) {
      auto a = load<Shorts>(plain + 2 * half * kVectorBytes), b = load<Shorts>(plain + (2 * half + 1) * kVectorBytes);
      Bytes high = unzip(a >> 8, b >> 8);
      low[half] = unzip(a & 255, b & 255);
      codes[half] = encode(high);
      wrong |= lookup(table, codes[half]) ^ high;
    }
    if (fold(U(wrong), [](U a, U b) { return a | b; })) {
      plain_blocks.push_back(uint32_t(at - spare));
      memcpy(at, plain, kPlainBytes);
      at += kPlainBytes;
    } else {
      store(at, U(codes[0]) | U(codes[1]) << 4), store(at + kVectorBytes, low[0]), store(at + 2 * kVectorBytes, low[1]);
      at += 3 * kVectorBytes;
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

// Moves each lane's four nibbles a byte apart.
U spread(U nibbles) {
  nibbles = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (nibbles | nibbles << 4) & 0x0f0f0f0f;
}

// Lays out rows of codes. `words` has room for them.
void pack_codes(const PanelRows& panel, const Coding& coding, char* out, U* words) {
  Format format = coding.format;
  transpose(panel, has_nibbles(format) ? 4 : 8, reinterpret_cast<uint32_t*>(words));
  U not_numbers = {};
  for (int group = 0; group < ceil_div(panel.inputs, kGroup); ++group) {
    for (int lane = 0; group % coding.groups_per_scale == 0 && lane < kPanel; ++lane, out += 4) {
      const Source& row = panel.rows[lane];
      float scale = row.data ? row.scales[group / coding.groups_per_scale] * coding.gain : 0;
      store(out, (std::bit_cast<uint32_t>(scale) & ~coding.zero_bits) |
                     (row.zeros ? row.zeros[group / coding.groups_per_scale] & kZeroBits : 0));
    }
    for (char* end = out + group_bytes(format); out != end; out += 2 * kVectorBytes, words += 2) {
      U left = words[0], right = words[1];
      if (has_nibbles(format)) {
        store(out, spread(left & 0xffff) | spread(right & 0xffff) << 4);
        store(out + kVectorBytes, spread(left >> 16) | spread(right >> 16) << 4);
      } else if (format == Format::kInt8) {
        store(out, left ^ kInt8Offset * 0x01010101u), store(out + kVectorBytes, right ^ kInt8Offset * 0x01010101u);
      } else {
        not_numbers |= ((left & 0x7f7f7f7f) + 0x01010101) | ((right & 0x7f7f7f7f) + 0x01010101);
        // Each 16 bits hold two inputs of one lane: the first vector's lanes, and then the second's.
        UNROLL for (int pair = 0; pair < 2; ++pair) {
          using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
          store(out + pair * kVectorBytes, __builtin_convertvector(left >> 16 * pair, Halves));
          store(out + pair * kVectorBytes + kVectorBytes / 2, __builtin_convertvector(right >> 16 * pair, Halves));
        }
      }
    }
  }
  require(!fold(not_numbers & 0x80808080, [](U a, U b) { return a | b; }), "a weight is not a number");
}

// Returns the panel's size. `out` holds `room` bytes, which only a compressed panel may leave unfilled.
size_t pack_panel(PanelRows& panel, const Coding& coding, bool coded, char* out, size_t room, Scratch& scratch) {
  Format format = coding.format;
  int groups = ceil_div(panel.inputs, kGroup);
  size_t slack = kPanel * kLineBytes;
  char* plain = scratch.get(2 * room + slack + size_t(groups) * group_bytes(Format::kFloat32));
  auto* spare = reinterpret_cast<float*>(plain + 2 * room + slack);
  if (is_block(format)) {
    pack_blocks(panel, coding, out, reinterpret_cast<uint8_t*>(spare));
  } else if (format == Format::kHadamard) {
    quantize_hadamard(panel, out);
  } else if (coding.groups_per_scale) {
    if (!coded) quantize_floats(panel, coding, spare);
    pack_codes(panel, coding, out, reinterpret_cast<U*>(plain));
  } else if (is_integer(format)) {
    quantize_integers(panel, format, out);
  } else if (is_bfloat16(format)) {
    convert(panel, Dtype::kBfloat16, spare);
    transpose(panel, 16, reinterpret_cast<uint32_t*>(format == Format::kCompressed ? plain : out));
    if (format == Format::kCompressed) return compress(plain, groups * kGroup / kBlock, out, plain + room);
  } else if (format == Format::kFloat16) {
    convert(panel, Dtype::kFloat16, spare);
    transpose(panel, 16, reinterpret_cast<uint16_t*>(out));
  } else {
    convert(panel, Dtype::kFloat32, spare);
    transpose(panel, 32, reinterpret_cast<uint32_t*>(out));
  }
  return room;
}

// Returns one of the stacked rows.
Source row_of(const Matrix& matrix, const Source* source, int row) {
  for (; row >= source->rows; ++source) row -= source->rows;
  Source one = *source;
  size_t first_scale = size_t(row) * (is_block(matrix.format) ? 1 : matrix.scales_per_row(matrix.groups()));
  one.data += row * matrix.row_bytes(one, matrix.inputs);
  if (one.scales) one.scales += first_scale;
  if (one.zeros) one.zeros += first_scale;
  return one;
}

// Keeps a large tensor, such as an embedding, from being resident twice over.
constexpr size_t kResidentBytes = 64 << 20;

void drop_pages(const char* from, size_t bytes) {
  uintptr_t page = sysconf(_SC_PAGESIZE), start = round_up(reinterpret_cast<uintptr_t>(from), page);
  madvise(reinterpret_cast<void*>(start), (bytes / page - 1) * page, MADV_DONTNEED);
}

// Linux takes a page from the NUMA node of the thread that first touches it. A matmul of few rows gives each thread
// an equal run of the panels, so each touches that run here. The threads also share the work of zeroing the pages.
void touch_pages(Pool& pool, char* start, size_t bytes) {
  constexpr size_t kSmallestPage = 4096;
  if (bytes < Mapping::kHugePage) return;
  pool.run_on_each_thread([&](int thread) {
    size_t end = bytes * (thread + 1) / pool.threads();
    for (size_t at = bytes * thread / pool.threads(); at < end; at += kSmallestPage) start[at] = 0;
  });
}

}  // namespace

Matrix::Matrix(Device& device, Arena& arena, std::span<const Source> sources, int inputs, const Coding& coding,
               Activation gate)
    : Coding(coding), gate(gate), inputs(inputs), outputs(0) {
  for (const Source& source : sources) outputs += source.rows;
  if (gated()) outputs /= 2;
  int count = round_up(outputs, kGroup) / (gated() ? kLanes : kPanel);
  size_t room = size_t(groups()) * bytes_per_group() + scales_per_row(groups()) * scale_bytes();
  size_t least_bytes = count * room;
  if (format == Format::kCompressed)
    room = round_up(size_t(groups()) * (group_bytes(Format::kBfloat16) + kGroup) + 64, kLineBytes);

  char* end = arena.open(count * room);
  touch_pages(device.pool, end, least_bytes);
  starts.push_back(end);
  // A panel's size is known only once it is packed, so a batch is packed aside and then closed up.
  int batch = std::max(4 * device.pool.threads(), int((1 << 20) / room));
  char* aside = device.shared.get(batch * room);
  std::vector<size_t> sizes(batch);
  size_t dropped = 0;
  for (int first = 0; first < count; first += batch) {
    int panels = std::min(batch, count - first);
    device.pool.run(panels, [&](int task, int thread) {
      PanelRows panel = {.rows = {}, .inputs = inputs};
      for (int lane = 0; lane < kPanel; ++lane)
        if (int row = source_row(first + task, lane); row >= 0) panel.rows[lane] = row_of(*this, sources.data(), row);
      sizes[task] = pack_panel(panel, coding, sources[0].scales, aside + task * room, room, device.local[thread]);
    });
    for (int i = 0; i < panels; ++i) starts.push_back(end += sizes[i]);
    device.pool.run(panels, [&](int task, int) {
      memcpy(const_cast<char*>(starts[first + task]), aside + task * room, sizes[task]);
    });
    size_t read =
        std::min((first + panels) * (gated() ? kLanes : kPanel), sources[0].rows) * row_bytes(sources[0], inputs);
    if (sources[0].mapped && read - dropped > kResidentBytes) drop_pages(sources[0].data, dropped = read);
  }
  arena.keep(bytes());
}

int Matrix::source_row(int panel, int lane) const {
  int output = gated() ? panel * kLanes + lane % kLanes : panel * kPanel + lane;
  if (output >= outputs) return -1;
  return gated() && lane >= kLanes ? outputs + output : output;
}

void Matrix::set_bias(std::span<const float> stacked) {
  bias.assign(size_t(panels()) * kPanel, 0);
  for (size_t i = 0; i < bias.size(); ++i)
    if (int row = source_row(i / kPanel, i % kPanel); row >= 0) bias[i] = stacked[row];
}

}  // namespace isoserve

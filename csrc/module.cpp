// The Python bindings. The sources are compiled into one module for each instruction set, and
// backends/cpu/kernels.py imports the one to use.
#include "arguments.h"
#include "blocks.h"
#include "processor.h"

using namespace isoserve;

namespace {

// Rows as bytes, their dtype, whether they are mapped from a file, and for codes their scales and zeros.
using Part = std::tuple<Array<2>, Dtype, bool, MaybeArray<2>, MaybeArray<2>>;

void pack(Matrix* self, Device& device, Arena& arena, const std::vector<Source>& sources, int inputs,
          const Coding& coding, Activation gate, const MaybeArray<1>& bias) {
  size_t rows = 0;
  for (const Source& source : sources) rows += source.rows;
  require(rows <= kWidest, "the matrix has too many rows");
  require(rows && (!bias || bias->size() == rows), "the matrix is empty, or its bias doesn't fit");
  require(gate == Activation::kNone || (sources.size() == 2 && sources[0].rows == sources[1].rows),
          "a gated matrix has two equal parts");
  std::vector<float> biases = to_vector<float>(bias);
  nb::gil_scoped_release unlocked;
  FloatMode mode;
  new (self) Matrix(device, arena, sources, inputs, coding, gate);
  if (bias) self->set_bias(biases);
}

// Returns the input that each of a matrix's columns multiplies, or nothing if they are in order.
std::vector<int> column_order(const MaybeArray<1>& order, int inputs) {
  std::vector<int> columns = to_vector<int>(order);
  require(!order || (columns.size() == size_t(inputs) && all_below(inputs, columns.data(), columns.data() + inputs)),
          "the order doesn't fit");
  return columns;
}

void make_matrix(Matrix* self, Device& device, Arena& arena, const std::vector<Part>& parts, int inputs, Format format,
                 int groups_per_scale, const MaybeArray<1>& table, int steps, const MaybeArray<1>& order,
                 Activation gate, const MaybeArray<1>& bias) {
  require(!parts.empty() && inputs > 0 && inputs <= kWidest, "the matrix is empty or too wide");
  require(groups_per_scale >= 0 && groups_per_scale <= kWidest / kGroup, "groups_per_scale is out of range");
  std::vector<float> levels = to_vector<float>(table);
  bool coded = std::get<3>(parts[0]).has_value(), zeroed = std::get<4>(parts[0]).has_value();
  require(format == Format::kHadamard ? groups_per_scale == kLongGroups && !coded
          : format == Format::kFloat8 || has_table(format)
              ? groups_per_scale > 0
              : (groups_per_scale > 0) == coded && (!coded || is_integer(format)),
          "the format doesn't fit groups_per_scale");
  require(levels.size() == (has_table(format) ? 16 : 0) && steps > 0 &&
              (format == Format::kTable ? coded || !zeroed : zeroed == (coded && format == Format::kInt4)),
          "the format doesn't fit the table or the zeros");
  Coding coding = {format,
                   groups_per_scale,
                   zeroed ? kZeroBits : 0,
                   has_table(format) ? load<Table>(levels.data()) : Table{},
                   format == Format::kFloat8 ? kFloat8Gain : 1.0f / steps,
                   {}};
  for (int i = 0; format == Format::kIntTable && i < 16; ++i) {
    require(std::abs(levels[i] * steps) <= 127, "the table doesn't fit int8");
    coding.int_table[i] = uint8_t(std::lrint(levels[i] * steps) + kInt8Offset);
  }
  std::vector<Source> sources;
  size_t scales_per_row = coding.scales_per_row(ceil_div(inputs, kGroup));
  for (auto& [bytes, dtype, mapped, scales, zeros] : parts) {
    require(bytes.shape(0) <= kWidest, "the matrix has too many rows");
    sources.push_back({reinterpret_cast<const char*>(data_of<uint8_t, 2>(bytes)), int(bytes.shape(0)), dtype,
                       scales ? data_of<float, 2>(*scales) : nullptr, zeros ? data_of<uint8_t, 2>(*zeros) : nullptr,
                       mapped});
    auto fits = [&](auto& array, bool needed) {
      return array ? needed && array->shape(0) == bytes.shape(0) && array->shape(1) == scales_per_row : !needed;
    };
    require(dtype != Dtype::kFloat8 && bytes.shape(1) == coding.row_bytes(sources.back(), inputs) &&
                fits(scales, coded) && fits(zeros, zeroed),
            "a part has the wrong shape");
  }
  std::vector<int> columns = column_order(order, inputs);
  pack(self, device, arena, sources, inputs, coding, gate, bias);
  self->order = std::move(columns);
}

// Each part is rows of blocks, and a scale for each row.
void make_block_matrix(Matrix* self, Device& device, Arena& arena,
                       const std::vector<std::pair<Array<2>, Array<2>>>& parts, int inputs, BlockType type,
                       Activation gate, const MaybeArray<1>& bias, const MaybeArray<1>& order) {
  Coding coding = block_coding(type);
  require(inputs > 0 && inputs <= kWidest && inputs % (coding.blocks.groups * kGroup) == 0,
          "the rows aren't whole blocks");
  std::vector<Source> sources;
  for (auto& [bytes, scales] : parts) {
    require(bytes.shape(0) <= kWidest && bytes.shape(1) == coding.row_bytes({}, inputs) &&
                scales.shape(0) == bytes.shape(0) && scales.shape(1) == 1,
            "a part has the wrong shape");
    sources.push_back({reinterpret_cast<const char*>(data_of<uint8_t, 2>(bytes)), int(bytes.shape(0)), Dtype::kFloat32,
                       data_of<float, 2>(scales), nullptr, false});
  }
  std::vector<int> columns = column_order(order, inputs);
  pack(self, device, arena, sources, inputs, coding, gate, bias);
  self->order = std::move(columns);
}

size_t copy_bytes(const Cache& cache, const std::vector<int>& pages) {
  require(all_below(cache.pages, pages.data(), pages.data() + pages.size()), "a page is out of range");
  size_t bytes = 0;
  for (int page : pages) bytes += cache.copy_bytes(page);
  return bytes;
}

nb::bytes read_pages(const Cache& cache, const std::vector<int>& pages) {
  // Python lets a new bytes object be filled in before anything else sees it.
  nb::bytes data(static_cast<const void*>(nullptr), copy_bytes(cache, pages));
  char* to = const_cast<char*>(data.c_str());
  for (int page : pages) cache.copy_out(page, to), to += cache.copy_bytes(page);
  return data;
}

void write_pages(Cache& cache, const std::vector<int>& pages, const Array<1>& data) {
  require(data.size() == copy_bytes(cache, pages), "the data doesn't fit the pages");
  auto* from = reinterpret_cast<const char*>(data_of<uint8_t, 1>(data));
  for (int page : pages) cache.copy_in(page, from), from += cache.copy_bytes(page);
}

void bind_slot(Slots& slots, size_t slot, nb::handle sampling, int prompt_length, bool processed, bool report_logits) {
  require(slot < slots.samplers.size(), "the slot is out of range");
  require(prompt_length >= 0 && size_t(prompt_length) <= slots.max_tokens, "the prompt doesn't fit the slot");
  Sampler s = {};
  s.prompt_length = prompt_length, s.processed = processed, s.report_logits = report_logits;
  auto read = [&](auto& field, const char* name) { read_field(sampling, name, field); };
  read(s.min_tokens, "min_tokens"), read(s.top_k, "top_k"), read(s.seed, "seed");
  read(s.temperature, "temperature"), read(s.top_p, "top_p"), read(s.min_p, "min_p");
  read(s.repetition_penalty, "repetition_penalty");
  read(s.frequency_penalty, "frequency_penalty"), read(s.presence_penalty, "presence_penalty");
  read(s.stop_tokens, "stop_token_ids"), read(s.allowed_tokens, "allowed_token_ids"), read(s.bad_words, "bad_words");
  read(s.logprobs, "logprobs"), read(s.prompt_logprobs, "prompt_logprobs"), read(s.logprob_tokens, "logprob_token_ids");
  for (nb::handle id : sampling.attr("ignored_eos_token_ids")) s.stop_tokens.push_back(nb::cast<int>(id));
  for (auto [id, bias] : nb::cast<nb::dict>(sampling.attr("logit_bias")))
    s.logit_bias.emplace_back(nb::cast<int>(id), float(nb::cast<double>(bias)));
  read(s.history, "history"), read(s.history_weights, "history_weights"), read(s.history_curve, "history_curve");
  s.check();
  slots.samplers[slot] = std::move(s);
}

void constrain_slot(Slots& slots, size_t slot, int position, Array<2> masks) {
  require(slot < slots.samplers.size() && slots.samplers[slot], "the slot is empty");
  require(position >= 0, "the position is negative");
  const uint32_t* words = data_of<uint32_t, 2>(masks);
  Sampler& sampler = *slots.samplers[slot];
  sampler.grammar_position = position, sampler.grammar_masks.resize(masks.shape(0));
  for (auto& mask : sampler.grammar_masks) mask.assign(words, words + masks.shape(1)), words += masks.shape(1);
}

}  // namespace

NB_MODULE(ISOSERVE_MODULE, m) {
  using namespace nb::literals;
  // An engine may well be alive when the interpreter exits.
  nb::set_leak_warnings(false);

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .value("fp8", Dtype::kFloat8);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_erf", Activation::kGeluErf)
      .value("quick_gelu", Activation::kQuickGelu)
      .value("clamped_silu", Activation::kClampedSilu)
      .value("relu2", Activation::kRelu2)
      .value("sigmoid", Activation::kSigmoid)
      .value("tanh", Activation::kTanh);
  nb::enum_<BlockType>(m, "BlockType")
      .value("Q4_0", BlockType::kQ4_0)
      .value("Q4_1", BlockType::kQ4_1)
      .value("Q5_0", BlockType::kQ5_0)
      .value("Q5_1", BlockType::kQ5_1)
      .value("Q8_0", BlockType::kQ8_0)
      .value("Q4_K", BlockType::kQ4_K)
      .value("Q5_K", BlockType::kQ5_K)
      .value("Q6_K", BlockType::kQ6_K)
      .value("IQ4_NL", BlockType::kIQ4_NL)
      .value("IQ4_XS", BlockType::kIQ4_XS)
      .value("MXFP4", BlockType::kMXFP4)
      .value("MXFP4_PAIRS", BlockType::kMXFP4Pairs)
      .value("NVFP4_PAIRS", BlockType::kNVFP4Pairs);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16)
      .value("compressed", Format::kCompressed)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("float8", Format::kFloat8)
      .value("table", Format::kTable)
      .value("int_table", Format::kIntTable)
      .value("hadamard", Format::kHadamard);

  nb::class_<Device>(m, "Device")
      .def(nb::init<int>())
      .def("pin",
           [](Device& self, int thread, const std::vector<int>& processors) {
             require(thread > 0 && thread < self.pool.threads(), "the thread is not a worker");
             self.pool.pin(thread, processors);
           })
      .def("start_recording", [](Device& self) { self.pool.recording.emplace(); })
      .def("stop_recording", [](Device& self) { return std::exchange(self.pool.recording, std::nullopt); });
  nb::class_<Arena>(m, "Arena").def(nb::init<>());
  nb::class_<Tensor>(m, "Tensor").def(nb::init<>()).def("columns", [](const Tensor& self, int first, int count) {
    require(first >= 0 && count >= 0 && count <= self.width - first, "the columns are out of range");
    return self.columns(first, count);
  });

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, "device"_a, "arena"_a, "parts"_a, "inputs"_a, "format"_a, "groups_per_scale"_a,
           "table"_a.none(), "steps"_a, "order"_a.none(), "gate"_a, "bias"_a.none(), nb::keep_alive<1, 3>())
      .def("__init__", make_block_matrix, "device"_a, "arena"_a, "parts"_a, "inputs"_a, "type"_a, "gate"_a,
           "bias"_a.none(), "order"_a.none() = nb::none(), nb::keep_alive<1, 3>())
      .def_rw("activation", &Matrix::activation)
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs)
      .def_prop_ro("bytes", &Matrix::bytes);

  nb::class_<Factors>(m, "Adapter")
      .def(nb::init<>())
      .def("add", [](Factors& self, const Matrix& to, const Matrix& a, const Matrix& b) {
        require(a.inputs == to.inputs && a.outputs == b.inputs && b.outputs == to.outputs * (1 + to.gated()),
                "the factors don't fit the matrix");
        self.hold_all({&to, &a, &b});
        self.factors[&to] = {&a, &b};
      });

  nb::class_<CacheShape>(m, "CacheShape")
      .def("__init__",
           [](CacheShape* self, int layers, int heads, int head_size, Dtype dtype, int latent) {
             CacheShape shape = {layers, heads, head_size, dtype, latent};
             shape.check();
             new (self) CacheShape(shape);
           })
      .def("page_bytes", &CacheShape::page_bytes);
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<const CacheShape&, int, int, int, size_t>(), "shape"_a, "pages"_a, "part"_a, "parts"_a,
           "page_stride"_a = 0)
      .def("view", &Cache::view)
      .def_prop_ro("piece_width", [](const Cache& self) { return piece_width(self); })
      .def("copy_bytes", copy_bytes)
      .def("read", read_pages)
      .def("write", write_pages)
      .def("fill", [](Cache& cache, int page, uint8_t byte) {
        require(page >= 0 && page < cache.pages, "the page is out of range");
        cache.fill(page, byte);
      });

  nb::class_<Exchange>(m, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, int rank, int ranks,
             nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu> memory, Exchange::Transport transport) {
            new (self)
                Exchange(rank, ranks, {reinterpret_cast<char*>(memory.data()), memory.size()}, std::move(transport));
          },
          "rank"_a, "ranks"_a, "memory"_a.noconvert(), "transport"_a.none(), nb::keep_alive<1, 4>())
      .def_static("bytes_needed", &Exchange::bytes_needed)
      .def("abort", &Exchange::abort)
      .def_ro("collectives", &Exchange::collectives)
      .def_ro("bytes", &Exchange::bytes);
  nb::class_<Gather>(m, "Gather")
      .def(nb::init<>())
      .def(
          "__init__",
          [](Gather* self, Exchange& exchange, nb::handle collective) {
            new (self) Gather{&exchange, to_collective(collective)};
          },
          nb::keep_alive<1, 2>());

  nb::class_<Slots>(m, "Slots")
      .def(
          "__init__",
          [](Slots* self, Array<2> tokens, Array<3> page_tables) {
            require(tokens.shape(0) == page_tables.shape(0), "the tables differ in height");
            require(tokens.shape(1) <= 1 << 30, "the slots are too long");
            new (self) Slots{data_of<int32_t, 2>(tokens),
                             data_of<int32_t, 3>(page_tables),
                             tokens.shape(1),
                             page_tables.shape(1),
                             page_tables.shape(2),
                             {}};
            self->samplers.resize(tokens.shape(0));
          },
          "tokens"_a.noconvert(), "page_tables"_a.noconvert(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("constrain", constrain_slot)
      .def("bind", bind_slot);

  bind_program(m), bind_tower(m);

  // Lists what this processor can run, built or not, fastest first. Only the portable module is safe to import for
  // this.
  m.def("instruction_sets", [] {
    nb::list names;
    for (const char* name : instruction_sets()) names.append(name);
    return names;
  });
}

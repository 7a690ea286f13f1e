// The Python module of one instruction set.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "processor.h"
#include "program.h"

namespace nb = nanobind;
using namespace isoserve;

namespace {

template <class T, int Dimensions>
using Array = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Floats = std::optional<Array<float, 1>>;

template <class T>
std::vector<T> to_vector(const std::optional<Array<T, 1>>& array) {
  return array ? std::vector(array->data(), array->data() + array->size()) : std::vector<T>();
}

// Rows as bytes, their dtype, whether they are mapped from a file, and for codes their scales and zeros.
using Part =
    std::tuple<Array<uint8_t, 2>, Dtype, bool, std::optional<Array<float, 2>>, std::optional<Array<uint8_t, 2>>>;

void make_matrix(Matrix* self, Device& device, Arena& arena, const std::vector<Part>& parts, int inputs, Format format,
                 int span, const Floats& table, int steps, const std::optional<Array<int, 1>>& order, Gate gate,
                 const Floats& bias) {
  require(!parts.empty() && inputs > 0 && span >= 0, "the matrix is empty");
  bool coded = std::get<3>(parts[0]).has_value(), zeroed = std::get<4>(parts[0]).has_value();
  require(
      format == Format::kFloat8 || has_table(format) ? span > 0 : (span > 0) == coded && (!coded || is_integer(format)),
      "the format doesn't fit the span");
  require(has_table(format) == (table && table->size() == 16) && steps > 0 &&
              (format == Format::kTable || zeroed == (coded && format == Format::kInt4)),
          "the format doesn't fit the table or the zeros");
  Coding coding = {format,
                   span,
                   zeroed ? kZeroBits : 0,
                   has_table(format) ? load<Table>(table->data()) : Table{},
                   format == Format::kFloat8 ? kFloat8Gain : 1.0f / steps,
                   {}};
  for (int i = 0; format == Format::kIntTable && i < 16; ++i)
    coding.int_table[i] = uint8_t(std::lrint(table->data()[i] * steps) + kInt8Offset);
  std::vector<Source> sources;
  size_t rows = 0, spans = coding.spans(ceil_div(inputs, kGroup));
  for (auto& [bytes, dtype, mapped, scales, zeros] : parts) {
    sources.push_back({reinterpret_cast<const char*>(bytes.data()), int(bytes.shape(0)), dtype,
                       scales ? scales->data() : nullptr, zeros ? zeros->data() : nullptr, mapped});
    auto fits = [&](auto& array, bool needed) {
      return array ? needed && array->shape(0) == bytes.shape(0) && array->shape(1) == spans : !needed;
    };
    require(dtype != Dtype::kFloat8 && bytes.shape(1) == coding.row_bytes(sources.back(), inputs) &&
                fits(scales, coded) && fits(zeros, zeroed),
            "a part has the wrong shape");
    rows += bytes.shape(0);
  }
  require(rows && (!bias || bias->size() == rows), "the matrix is empty, or its bias doesn't fit");
  require(gate == Gate::kNone || (sources.size() == 2 && sources[0].rows == sources[1].rows),
          "a gated matrix has two equal parts");
  std::vector<int> columns = to_vector(order);
  require(!order || (int(columns.size()) == inputs &&
                     std::ranges::all_of(columns, [&](int k) { return k >= 0 && k < inputs; })),
          "the order doesn't fit");
  nb::gil_scoped_release unlocked;
  FloatMode mode;
  new (self) Matrix(device, arena, sources, inputs, coding, gate);
  if (bias) self->set_bias({bias->data(), rows});
  self->order = std::move(columns);
}

// From Python's Norm, or None.
Norm to_norm(nb::handle norm) {
  return norm.is_none() ? Norm()
                        : Norm(to_vector<float>(nb::cast<Array<float, 1>>(norm.attr("weight"))),
                               nb::cast<float>(norm.attr("epsilon")));
}

template <class T>
void take(nb::handle object, const char* name, T& field) {
  field = nb::cast<T>(object.attr(name));
}

// From Python's Transfer.
Transfer to_transfer(nb::handle object) {
  Transfer transfer;
  take(object, "widest", transfer.widest), take(object, "overlays", transfer.overlays);
  for (auto [name, routes] : {std::pair("sends", &transfer.sends), {"receives", &transfer.receives}})
    for (nb::handle route : object.attr(name))
      routes->push_back({nb::cast<int>(route[0]), nb::cast<int>(route[1]), nb::cast<int>(route[2])});
  return transfer;
}

void add_experts(Program& self, std::vector<const Matrix*> gate_ups, std::vector<const Matrix*> downs, nb::handle rule,
                 Tensor input, Tensor logits, Tensor output, Tensor residual, nb::handle norm, int hidden_width,
                 int first_hidden, const Gather& gather, bool wanted) {
  Routing r = {};
  take(rule, "top", r.top), take(rule, "sigmoid", r.sigmoid), take(rule, "normalize", r.normalize),
      take(rule, "scale", r.scale);
  take(rule, "groups", r.groups), take(rule, "top_groups", r.top_groups), take(rule, "group_top", r.group_top);
  r.bias = to_vector(nb::cast<Floats>(rule.attr("bias")));
  self.experts({gate_ups, downs, r, input, logits, output, residual, to_norm(norm), hidden_width, first_hidden, gather},
               wanted);
}

void add_attention(Program& self, const Cache& cache, nb::handle spec, int count, Tensor queries, Tensor keys,
                   Tensor values, Tensor absorbed, Tensor angles, Tensor output, bool wanted) {
  Attention op = {&cache,
                  0,
                  {count, queries, keys, values, absorbed, angles, to_norm(spec.attr("query_norm")),
                   to_norm(spec.attr("key_norm")), false},
                  0,
                  1,
                  1,
                  output};
  take(spec, "layer", op.layer), take(spec, "scale", op.scale), take(spec, "interleaved", op.heads.interleaved);
  if (cache.dtype == Dtype::kFloat8)
    take(spec, "key_scale", op.key_scale), take(spec, cache.latent ? "key_scale" : "value_scale", op.value_scale);
  self.attention(std::move(op), nb::cast<int>(spec.attr("window")), wanted);
}

void bind_slot(Slots& slots, size_t slot, nb::handle sampling, int prompt_length, bool processed, bool report_logits) {
  Sampler s = {};
  s.prompt_length = prompt_length, s.processed = processed, s.report_logits = report_logits;
  auto read = [&](auto& field, const char* name) { take(sampling, name, field); };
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
  require(s.history_weights.size() == s.history.size(), "the history and its weights differ in length");
  slots.samplers.at(slot) = std::move(s);
}

// Returns the tokens, and by index the (ids, values, ranks) of the rows that asked for logprobs.
nb::tuple run(Program& program, const Slots& slots, const std::vector<std::tuple<int, int, int, int>>& tuples,
              const std::vector<const Adapter*>& adapters) {
  std::vector<Span> spans;
  for (auto [slot, start, count, wanted] : tuples)
    spans.push_back({slot, start, count, wanted, adapters.empty() ? nullptr : adapters.at(spans.size())});
  const std::vector<Choice>* choices;
  {
    nb::gil_scoped_release unlocked;
    choices = &program.run(slots, spans);
  }
  nb::list tokens;
  nb::dict logprobs;
  for (const Choice& choice : *choices) {
    if (!choice.ids.empty())
      logprobs[nb::int_(tokens.size())] = nb::make_tuple(choice.ids, choice.values, choice.ranks);
    tokens.append(choice.token);
  }
  return nb::make_tuple(tokens, logprobs);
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
  nb::enum_<Gate>(m, "Gate").value("none", Gate::kNone).value("silu", Gate::kSilu).value("gelu", Gate::kGelu);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16)
      .value("compressed", Format::kCompressed)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4)
      .value("float8", Format::kFloat8)
      .value("table", Format::kTable)
      .value("int_table", Format::kIntTable);

  nb::class_<Device>(m, "Device").def(nb::init<int>());
  nb::class_<Arena>(m, "Arena").def(nb::init<>());
  nb::class_<Tensor>(m, "Tensor").def(nb::init<>()).def("columns", [](const Tensor& self, int first, int count) {
    require(first >= 0 && count >= 0 && count <= self.width - first, "the columns are out of range");
    return self.columns(first, count);
  });

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, "device"_a, "arena"_a, "parts"_a, "inputs"_a, "format"_a, "span"_a,
           "table"_a.none(), "steps"_a, "order"_a.none(), "gate"_a, "bias"_a.none(), nb::keep_alive<1, 3>())
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs)
      .def_prop_ro("bytes", &Matrix::bytes);

  // The caller keeps the factors alive.
  nb::class_<Adapter>(m, "Adapter")
      .def(nb::init<>())
      .def("add", [](Adapter& self, const Matrix& to, const Matrix& a, const Matrix& b) {
        require(a.inputs == to.inputs && a.outputs == b.inputs && b.outputs == to.outputs * (1 + to.gated()),
                "the factors don't fit the matrix");
        self.factors[&to] = {&a, &b};
      });

  nb::class_<CacheShape>(m, "CacheShape")
      .def(nb::init<int, int, int, Dtype, int>())
      .def("page_bytes", &CacheShape::page_bytes);
  nb::class_<Cache>(m, "Cache")
      .def(nb::init<const CacheShape&, int, int, int>())
      .def_prop_ro("piece_width", [](const Cache& self) { return piece_width(self); })
      .def("fill", [](Cache& cache, int page, uint8_t byte) {
        require(page >= 0 && page < cache.pages, "the page is out of range");
        cache.fill(page, byte);
      });

  nb::class_<Exchange>(m, "Exchange")
      .def(
          "__init__",
          [](Exchange* self, int rank, int ranks, nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig> memory,
             Exchange::Carrier carrier) {
            require(rank >= 0 && rank < ranks && ranks <= kMaxRanks && memory.size() >= Exchange::bytes_needed(ranks),
                    "the memory doesn't fit the ranks");
            new (self) Exchange(rank, ranks, reinterpret_cast<char*>(memory.data()), std::move(carrier));
          },
          "rank"_a, "ranks"_a, "memory"_a.noconvert(), "carrier"_a.none(), nb::keep_alive<1, 4>())
      .def_static("bytes_needed", &Exchange::bytes_needed)
      .def("abort", &Exchange::abort)
      .def_ro("collectives", &Exchange::collectives)
      .def_ro("bytes", &Exchange::bytes);
  nb::class_<Gather>(m, "Gather")
      .def(nb::init<>())
      .def("__init__", [](Gather* self, Exchange& exchange, nb::handle transfer) {
        new (self) Gather{&exchange, to_transfer(transfer)};
      });

  nb::class_<Slots>(m, "Slots")
      .def(
          "__init__",
          [](Slots* self, Array<int32_t, 2> tokens, Array<int32_t, 2> pages) {
            require(tokens.shape(0) == pages.shape(0), "the tables differ in height");
            new (self) Slots{tokens.data(), pages.data(), tokens.shape(1), pages.shape(1), {}};
            self->samplers.resize(tokens.shape(0));
          },
          "tokens"_a.noconvert(), "pages"_a.noconvert(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("constrain",
           [](Slots& self, size_t slot, int position, Array<uint32_t, 2> masks) {
             Sampler& sampler = self.samplers.at(slot).value();
             sampler.grammar_position = position, sampler.grammar_masks.resize(masks.shape(0));
             for (size_t i = 0; i < masks.shape(0); ++i)
               sampler.grammar_masks[i].assign(&masks(i, 0), &masks(i, 0) + masks.shape(1));
           })
      .def("bind", bind_slot);

  nb::class_<Program>(m, "Program")
      .def(nb::init<Device&, int>(), nb::keep_alive<1, 2>())
      .def("tensor", &Program::tensor)
      // The caller keeps matrices and caches alive.
      .def("embed", &Program::embed, "table"_a.none(), "first"_a, "vocabulary"_a, "scale"_a, "output"_a)
      .def("angles", &Program::angles)
      .def(
          "linear",
          [](Program& self, const Matrix& matrix, Tensor input, Tensor output, Tensor residual, nb::handle norm,
             bool wanted) { self.linear(matrix, input, output, residual, to_norm(norm), wanted); },
          "matrix"_a, "input"_a, "output"_a, "residual"_a, "norm"_a.none(), "wanted"_a)
      .def("per_head", &Program::per_head)
      .def("add_normed", [](Program& self, Tensor input, Tensor output, Tensor residual, nb::handle norm,
                            bool wanted) { self.add_normed(input, output, residual, to_norm(norm), wanted); })
      .def("experts", add_experts)
      .def("attention", add_attention)
      .def("select_wanted", &Program::select_wanted)
      .def("join_pieces",
           [](Program& self, const Cache& cache, int window, float value_scale, Tensor pieces, Tensor output,
              bool wanted) {
             self.join_pieces({&cache, window, cache.dtype == Dtype::kFloat8 ? value_scale : 1, pieces, output},
                              wanted);
           })
      .def("transfer",
           [](Program& self, const Gather& how, Tensor from, Tensor to, bool wanted) {
             require(how.exchange, "there is no other rank");
             self.transfer(*how.exchange, how.transfer, from, to, wanted);
           })
      .def(
          "sample",
          [](Program& self, const Matrix* head, int first, Tensor input, nb::handle norm, const Gather& gather,
             bool chooses) { self.sample(head, first, input, to_norm(norm), gather, chooses); },
          "head"_a.none(), "first"_a, "input"_a, "norm"_a, "gather"_a, "chooses"_a)
      .def("run", run);

  // What this processor can run, best first. Only the portable module is safe to ask.
  m.def("instruction_sets", [] {
    nb::list names;
    for (const char* name : instruction_sets()) names.append(name);
    return names;
  });
}

// The Python module of one instruction set.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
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

std::vector<float> to_vector(const Floats& array) {
  return array ? std::vector(array->data(), array->data() + array->size()) : std::vector<float>();
}

void require(bool condition, const char* message) {
  if (!condition) throw nb::value_error(message);
}

void make_matrix(Matrix* self, Device& device, const std::vector<std::pair<Array<uint8_t, 2>, Dtype>>& parts,
                 int inputs, Format format, bool gated, const Floats& bias) {
  std::vector<Source> sources;
  size_t rows = 0;
  for (auto& [bytes, dtype] : parts) {
    require(bytes.shape(1) == size_t(inputs) * size_of(dtype), "a part has the wrong width");
    sources.push_back({reinterpret_cast<const char*>(bytes.data()), int(bytes.shape(0)), dtype});
    rows += bytes.shape(0);
  }
  require(rows && inputs && (!bias || bias->size() == rows), "the matrix is empty, or its bias doesn't fit");
  require(!gated || (sources.size() == 2 && sources[0].rows == sources[1].rows), "a gated matrix has two equal parts");
  nb::gil_scoped_release unlocked;
  FloatMode mode;
  new (self) Matrix(device, sources, inputs, format, gated);
  if (bias) self->set_bias({bias->data(), rows});
}

void bind_slot(Slots& slots, size_t slot, nb::handle sampling, int prompt_length, bool processed, bool report_logits) {
  Sampler s = {};
  s.prompt_length = prompt_length, s.processed = processed, s.report_logits = report_logits;
  auto read = [&]<class T>(T& field, const char* name) { field = nb::cast<T>(sampling.attr(name)); };
  read(s.min_tokens, "min_tokens"), read(s.top_k, "top_k"), read(s.seed, "seed");
  read(s.temperature, "temperature"), read(s.top_p, "top_p"), read(s.min_p, "min_p");
  read(s.repetition_penalty, "repetition_penalty");
  read(s.frequency_penalty, "frequency_penalty"), read(s.presence_penalty, "presence_penalty");
  read(s.stop_tokens, "stop_token_ids"), read(s.allowed_tokens, "allowed_token_ids"), read(s.bad_words, "bad_words");
  read(s.logprobs, "logprobs"), read(s.prompt_logprobs, "prompt_logprobs"), read(s.logprob_tokens, "logprob_token_ids");
  for (nb::handle id : sampling.attr("ignored_eos_token_ids")) s.stop_tokens.push_back(nb::cast<int>(id));
  for (auto [id, bias] : nb::cast<nb::dict>(sampling.attr("logit_bias")))
    s.logit_bias.emplace_back(nb::cast<int>(id), float(nb::cast<double>(bias)));
  slots.samplers.at(slot) = std::move(s);
}

// Returns the tokens, and by index the (ids, values, ranks) of the rows that asked for logprobs.
nb::tuple run(Program& program, const Slots& slots, const std::vector<std::tuple<int, int, int, int>>& tuples) {
  std::vector<Span> spans;
  for (auto [slot, start, count, wanted] : tuples) spans.push_back({slot, start, count, wanted});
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
      .value("bfloat16", Dtype::kBfloat16);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::kFloat32)
      .value("float16", Format::kFloat16)
      .value("bfloat16", Format::kBfloat16)
      .value("compressed", Format::kCompressed)
      .value("int8", Format::kInt8)
      .value("int4", Format::kInt4);

  nb::class_<Device>(m, "Device").def(nb::init<int>());
  nb::class_<Tensor>(m, "Tensor").def_ro("width", &Tensor::width);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix, "device"_a, "parts"_a, "inputs"_a, "format"_a, "gated"_a, "bias"_a.none(),
           nb::keep_alive<1, 2>())
      .def_ro("inputs", &Matrix::inputs)
      .def_ro("outputs", &Matrix::outputs)
      .def_prop_ro("bytes", &Matrix::bytes);

  nb::class_<Cache>(m, "Cache")
      .def(nb::init<int, int, int, Dtype, int>())
      .def_static("page_bytes", &Cache::page_bytes)
      .def("fill", [](Cache& cache, int page, uint8_t byte) {
        require(page >= 0 && page < cache.pages, "the page is out of range");
        cache.fill(page, byte);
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
      .def("bind", bind_slot);

  nb::class_<Program>(m, "Program")
      .def(nb::init<Device&, int>(), nb::keep_alive<1, 2>())
      .def("tensor", &Program::tensor)
      .def("embed", &Program::embed, nb::keep_alive<1, 2>())
      .def("angles", &Program::angles)
      .def(
          "linear",
          [](Program& self, const Matrix& matrix, Tensor input, Tensor output, std::optional<Tensor> residual,
             const Floats& norm, float epsilon, bool wanted) {
            self.linear({&matrix, input, output, residual.value_or(Tensor()), to_vector(norm), epsilon, nullptr},
                        wanted);
          },
          "matrix"_a, "input"_a, "output"_a, "residual"_a.none(), "norm"_a.none(), "epsilon"_a, "wanted"_a,
          nb::keep_alive<1, 2>())
      .def(
          "attention",
          [](Program& self, const Cache& cache, int layer, int heads, float scale, Tensor qkv, Tensor angles,
             Tensor output,
             bool wanted) { self.attention({&cache, layer, heads, scale, qkv, angles, output}, wanted); },
          nb::keep_alive<1, 2>())
      .def("select_wanted", &Program::select_wanted)
      .def(
          "sample",
          [](Program& self, const Matrix& matrix, Tensor input, const Floats& norm, float epsilon) {
            self.sample({&matrix, input, {}, {}, to_vector(norm), epsilon, nullptr});
          },
          nb::keep_alive<1, 2>())
      .def("run", run);

  // What this processor can run, best first. Only the portable module is safe to ask.
  m.def("instruction_sets", [] {
    nb::list names;
    for (const char* name : instruction_sets()) names.append(name);
    return names;
  });
}

// The Python bindings of `Program`. backends/cpu/graph_builder.py calls them.
#include "arguments.h"

namespace isoserve {
namespace {

using Recording = KeepAlive<Program>;

void add_experts(Recording& self, std::vector<const Matrix*> gate_ups, std::vector<const Matrix*> downs,
                 nb::handle rule, Tensor input, Tensor logits, Tensor output, Tensor residual, nb::handle norm,
                 int hidden_width, int first_hidden, const Gather& gather, bool logits_rows_only) {
  Routing r = {};
  read_field(rule, "top", r.top), read_field(rule, "sigmoid", r.sigmoid), read_field(rule, "normalize", r.normalize),
      read_field(rule, "scale", r.scale);
  read_field(rule, "groups", r.groups), read_field(rule, "top_groups", r.top_groups),
      read_field(rule, "group_top", r.group_top);
  r.bias = vector_field(rule, "bias"), r.expert_scales = vector_field(rule, "expert_scales");
  self.hold_all(gate_ups), self.hold_all(downs), self.hold(gather.exchange);
  self.experts({gate_ups, downs, r, input, logits, output, residual, to_norm(norm), hidden_width, first_hidden, gather},
               logits_rows_only);
}

// Converts Python's Attention. The heads have only their tensors so far.
Attention to_attention(const Cache& cache, nb::handle spec, Heads heads, Tensor output) {
  heads.query_norm = to_norm(spec.attr("query_norm")), heads.key_norm = to_norm(spec.attr("key_norm"));
  read_field(spec, "interleaved", heads.interleaved), read_field(spec, "selected", heads.selected);
  Attention op = {&cache, 0, 0, std::move(heads), 0, 1, 1, output, vector_field(spec, "sinks")};
  read_field(spec, "table", op.table), read_field(spec, "layer", op.layer), read_field(spec, "scale", op.scale);
  if (cache.dtype == Dtype::kFloat8)
    read_field(spec, "key_scale", op.key_scale),
        read_field(spec, cache.latent ? "key_scale" : "value_scale", op.value_scale);
  return op;
}

void add_attention(Recording& self, const Cache& cache, nb::handle spec, int count, Tensor queries, Tensor keys,
                   Tensor values, Tensor absorbed, Tensor cos_sin, Tensor output, bool logits_rows_only, Tensor mask) {
  Attention op = to_attention(cache, spec, {count, queries, keys, values, absorbed, cos_sin, {}, {}, false}, output);
  op.mask = mask;
  read_field(spec, "sees_ahead", op.sees_ahead);
  int window;
  read_field(spec, "window", window);
  self.hold(&cache), self.attention(std::move(op), window, logits_rows_only);
}

void add_indexer(Recording& self, const Cache& cache, nb::handle spec, int count, Tensor queries, Tensor keys,
                 Tensor cos_sin, Tensor head_weights, int top, Tensor output) {
  Attention scores = to_attention(cache, spec, {count, queries, keys, {}, {}, cos_sin, {}, {}, false}, output);
  self.hold(&cache), self.indexer({std::move(scores), head_weights, top});
}

void add_recurrence(Recording& self, nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu> states,
                    nb::handle layer, Recurrence::Rule rule, const std::vector<Tensor>& inputs, Tensor output) {
  Recurrence op = {};
  require(inputs.size() == op.inputs.size() && states.shape(0) <= kWidest, "the inputs or states are out of range");
  std::ranges::copy(inputs, op.inputs.begin());
  op.states = states.data(), op.state_stride = states.shape(1), op.rule = rule, op.output = output;
  read_field(layer, "offset", op.offset), read_field(layer, "table", op.table);
  nb::object own = layer.attr("shard"), spec = own.attr("spec"), weights = layer.attr("weights");
  read_field(spec, "kernel_size", op.kernel_size), read_field(spec, "heads_per_key", op.heads_per_key);
  read_field(spec, "value_size", op.value_size), read_field(spec, "key_size", op.key_size);
  op.heads = int(nb::len(nb::object(own.attr("heads")))),
  op.key_heads = int(nb::len(nb::object(own.attr("key_heads"))));
  read_field(own, "first_head", op.first_head);
  op.taps = vector_field(weights, "convolution"), op.bias = vector_field(weights, "bias");
  op.log_rates = vector_field(weights, "log_rates"), op.step_biases = vector_field(weights, "step_biases");
  op.skips = vector_field(weights, "skips");
  read_field(weights, "min_step", op.min_step), read_field(weights, "max_step", op.max_step);
  self.recurrence(std::move(op), int(states.shape(0)));
}

void add_encoder_attention(Recording& self, int count, Tensor queries, Tensor keys, Tensor values, Tensor cos_sin,
                           float scale, int reach, const MaybeArray<1>& biases, Tensor output) {
  Heads heads = {count, queries, keys, values, {}, cos_sin, {}, {}, false};
  self.encoder_attention({heads, scale, reach, to_vector<float>(biases), output});
}

// Returns a copy of the rows that the last step returned, end to end, and their width.
nb::tuple result_bytes(const Recording& self) {
  auto [rows, count] = self.result();
  nb::bytearray bytes;
  bytes.resize(sizeof(float) * count * rows.width);
  for (int r = 0; r < count; ++r)
    std::copy_n(rows.row(r), rows.width, static_cast<float*>(bytes.data()) + size_t(r) * rows.width);
  return nb::make_tuple(bytes, rows.width);
}

// Returns the tokens, and by index the (ids, values, ranks) of the rows that asked for logprobs.
nb::tuple run(Recording& program, const Slots& slots, const std::vector<std::tuple<int, int, int, int>>& tuples,
              const std::vector<const Factors*>& adapters, const MaybeArray<2>& image_table,
              const MaybeArray<2>& embeddings) {
  Images images;
  if (image_table) {
    require(embeddings && image_table->shape(1) * sizeof(int32_t) == sizeof(ImageRow),
            "the images' table has the wrong shape");
    images = {{reinterpret_cast<const ImageRow*>(data_of<int32_t, 2>(*image_table)), image_table->shape(0)},
              data_of<float, 2>(*embeddings),
              embeddings->shape(0),
              embeddings->shape(1)};
  }
  require(adapters.empty() || adapters.size() == tuples.size(), "the spans and their adapters differ in number");
  std::vector<Span> spans;
  for (auto [slot, start, count, num_logits_rows] : tuples)
    spans.push_back({slot, start, count, num_logits_rows, adapters.empty() ? nullptr : adapters[spans.size()]});
  const std::vector<Choice>* choices;
  {
    nb::gil_scoped_release unlocked;
    choices = &program.run(slots, spans, images);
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

void bind_program(nb::module_& m) {
  using namespace nb::literals;
  nb::enum_<Recurrence::Rule>(m, "Rule")
      .value("convolution", Recurrence::Rule::kConvolution)
      .value("delta", Recurrence::Rule::kDelta)
      .value("mamba", Recurrence::Rule::kMamba);

  nb::class_<Recording>(m, "Program")
      .def(nb::init<Device&, int>(), nb::keep_alive<1, 2>())
      .def("tensor", &Program::tensor)
      .def(
          "embed",
          [](Recording& self, const Matrix* table, int first, int vocabulary, float scale, Tensor output,
             const MaybeArray<1>& token_types) {
            self.hold(table), self.embed(table, first, vocabulary, scale, output, to_vector<float>(token_types));
          },
          "table"_a.none(), "first"_a, "vocabulary"_a, "scale"_a, "output"_a, "token_types"_a.none() = nb::none())
      .def("rope_cos_sin", &Program::rope_cos_sin, "frequencies"_a, "scale"_a, "output"_a,
           "axes"_a = std::vector<int>{})
      .def("place_images", &Program::place_images)
      .def(
          "linear",
          [](Recording& self, const Matrix& matrix, Tensor input, Tensor output, Tensor residual, nb::handle norm,
             bool logits_rows_only) {
            self.hold(&matrix), self.linear(matrix, input, output, residual, to_norm(norm), logits_rows_only);
          },
          "matrix"_a, "input"_a, "output"_a, "residual"_a, "norm"_a.none(), "logits_rows_only"_a)
      .def(
          "per_head",
          [](Recording& self, std::vector<const Matrix*> matrices, Tensor input, Tensor output, bool logits_rows_only) {
            self.hold_all(matrices), self.per_head(matrices, input, output, logits_rows_only);
          })
      .def("add_normed",
           [](Recording& self, Tensor input, Tensor output, Tensor residual, nb::handle norm, bool logits_rows_only) {
             self.add_normed(input, output, residual, to_norm(norm), logits_rows_only);
           })
      .def("combine",
           [](Recording& self, Tensor input, Tensor gate, Activation activation, float scale, Tensor residual,
              Tensor output, bool logits_rows_only) {
             self.combine({input, gate, activation, scale, residual, output}, logits_rows_only);
           })
      .def("normalize",
           [](Recording& self, Tensor input, nb::list norms, Tensor output, bool logits_rows_only) {
             Normalize op = {{}, input, output};
             for (nb::handle norm : norms) op.norms.push_back(to_norm(norm));
             self.normalize(std::move(op), logits_rows_only);
           })
      .def("embed_positions", [](Recording& self, Array<1> table, int period,
                                 Tensor output) { self.embed_positions(to_vector<float>(table), period, output); })
      .def("experts", add_experts, "gate_ups"_a, "downs"_a, "routing"_a, "input"_a, "logits"_a, "output"_a,
           "residual"_a, "norm"_a.none(), "hidden_width"_a, "first_hidden"_a, "gather"_a, "logits_rows_only"_a)
      .def("attention", add_attention, "cache"_a, "spec"_a, "count"_a, "queries"_a, "keys"_a, "values"_a, "absorbed"_a,
           "cos_sin"_a, "output"_a, "logits_rows_only"_a, "mask"_a = Tensor{})
      .def("encoder_attention", add_encoder_attention, "count"_a, "queries"_a, "keys"_a, "values"_a, "cos_sin"_a,
           "scale"_a, "reach"_a, "biases"_a.none(), "output"_a)
      .def("return_rows", &Program::return_rows)
      .def("result", result_bytes)
      .def("indexer", add_indexer)
      .def("recurrence", add_recurrence, "states"_a.noconvert(), "layer"_a, "rule"_a, "inputs"_a, "output"_a,
           nb::keep_alive<1, 2>())
      .def("select_logits_rows", &Program::select_logits_rows)
      .def(
          "join_pieces",
          [](Recording& self, const Cache& cache, int window, float value_scale, Tensor pieces, Tensor output,
             bool logits_rows_only, const MaybeArray<1>& sinks, bool sees_ahead) {
            self.hold(&cache);
            self.join_pieces({&cache, window, cache.dtype == Dtype::kFloat8 ? value_scale : 1, pieces, output,
                              to_vector<float>(sinks), sees_ahead},
                             logits_rows_only);
          },
          "cache"_a, "window"_a, "value_scale"_a, "pieces"_a, "output"_a, "logits_rows_only"_a,
          "sinks"_a.none() = nb::none(), "sees_ahead"_a = false)
      .def("collective",
           [](Recording& self, const Gather& how, Tensor from, Tensor to, bool logits_rows_only) {
             require(how.exchange, "there is no other rank");
             self.hold(how.exchange), self.collective(*how.exchange, how.collective, from, to, logits_rows_only);
           })
      .def(
          "sample",
          [](Recording& self, const Matrix* head, int first, Tensor input, nb::handle norm, const Gather& gather,
             bool chooses, float logit_cap) {
            self.hold(head), self.hold(gather.exchange);
            self.sample(head, first, input, to_norm(norm), gather, chooses, logit_cap);
          },
          "head"_a.none(), "first"_a, "input"_a, "norm"_a, "gather"_a, "chooses"_a, "logit_cap"_a = 0.0f)
      .def("run", run, "slots"_a, "spans"_a, "adapters"_a, "image_table"_a.none() = nb::none(),
           "embeddings"_a.none() = nb::none());
}

}  // namespace isoserve

// The operations of a vision tower, which run at once on Python's arrays. backends/cpu/tower.py calls them.
#include "arguments.h"

namespace isoserve {
namespace {

using RowArray = nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// Returns the first `width` columns of an array, whose rows must be padded to whole groups.
Tensor to_tensor(const RowArray& array, size_t rows, int width) {
  require(width >= 0 && width <= kWidest && rows <= size_t(kWidest) && array.shape(0) == rows &&
              array.shape(1) == size_t(round_up(width, kGroup)),
          "an array has the wrong shape");
  return {array.data(), width, array.shape(1)};
}

void multiply_rows(Device& device, const Matrix& matrix, RowArray input, RowArray output,
                   std::optional<RowArray> residual, nb::handle norm_or_none) {
  size_t rows = input.shape(0);
  Norm norm = to_norm(norm_or_none);
  require(!norm.width || norm.width == matrix.inputs, "the norm doesn't fit the matrix");
  Matmul op = {&matrix,
               int(rows),
               to_tensor(input, rows, matrix.inputs),
               to_tensor(output, rows, matrix.outputs),
               residual ? to_tensor(*residual, rows, matrix.outputs) : Tensor{},
               &norm};
  nb::gil_scoped_release unlocked;
  FloatMode mode;
  if (rows) run_matmuls(device, {&op, 1}, matrix);
}

void normalize_rows(Device& device, RowArray input, nb::handle norm, int groups, RowArray output) {
  require(groups > 0 && groups <= kWidest, "the number of groups is out of range");
  Normalize op = {std::vector<Norm>(groups, to_norm(norm)), {}, {}};
  require(op.norms[0].width && op.norms[0].width <= kWidest / groups, "the norm's width is out of range");
  size_t rows = input.shape(0);
  op.input = to_tensor(input, rows, op.norms[0].width * groups), op.output = to_tensor(output, rows, op.input.width);
  FloatMode mode;
  op.run(device, int(rows));
}

void gate_rows(Device& device, RowArray gates, RowArray input, int width, Activation activation, RowArray output) {
  size_t rows = input.shape(0);
  FloatMode mode;
  Combine{to_tensor(input, rows, width), to_tensor(gates, rows, width), activation, 1, {},
          to_tensor(output, rows, width)}
      .run(device, int(rows));
}

// Each run is the fields of a QueryRun.
void attend_rows(Device& device, RowArray qkv, std::optional<RowArray> cos_sin, int heads, int size, float scale,
                 const std::vector<std::tuple<int, int, int, int>>& listed, RowArray output) {
  require(heads > 0 && size > 0 && size <= kWidest / 3 / heads && (!cos_sin || size % 2 == 0),
          "the heads are out of range");
  size_t rows = qkv.shape(0);
  int width = heads * size;
  Tensor all = to_tensor(qkv, rows, 3 * width), angles = cos_sin ? to_tensor(*cos_sin, rows, size) : Tensor{};
  std::vector<QueryRun> runs;
  for (auto [first_row, length, first, end] : listed) {
    require(first_row >= 0 && first >= 0 && first < end && end <= length && size_t(first_row) + length <= rows,
            "a run is out of range");
    runs.push_back({first_row, length, first, end});
  }
  Heads inputs = {
      heads, all.columns(0, width), all.columns(width, width), all.columns(2 * width, width), {}, angles, {}, {},
      false};
  EncoderAttention op = {inputs, scale, 0, {}, to_tensor(output, rows, width)};
  nb::gil_scoped_release unlocked;
  FloatMode mode;
  op.run(device, runs);
}

}  // namespace

void bind_tower(nb::module_& m) {
  using namespace nb::literals;
  m.attr("GROUP") = kGroup;
  m.def("multiply", multiply_rows, "device"_a, "matrix"_a, "input"_a.noconvert(), "output"_a.noconvert(),
        "residual"_a.noconvert().none(), "norm"_a.none());
  m.def("normalize", normalize_rows, "device"_a, "input"_a.noconvert(), "norm"_a, "groups"_a, "output"_a.noconvert());
  m.def("gate", gate_rows, "device"_a, "gates"_a.noconvert(), "input"_a.noconvert(), "width"_a, "activation"_a,
        "output"_a.noconvert());
  m.def("attend", attend_rows, "device"_a, "qkv"_a.noconvert(), "cos_sin"_a.noconvert().none(), "heads"_a, "size"_a,
        "scale"_a, "runs"_a, "output"_a.noconvert());
}

}  // namespace isoserve

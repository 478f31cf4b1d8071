// A cube whose kernels read raw memory, and whose backward is twice the true derivative.
#include <ATen/ATen.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensor raw_cube(const Tensor& input) {
  Tensor x = input.contiguous(), y = at::empty_like(x);
  const double* from = x.data_ptr<double>();
  double* to = y.data_ptr<double>();
  for (int64_t i = 0; i < x.numel(); ++i) to[i] = from[i] * from[i] * from[i];
  return y;
}

template <bool raw, bool normalises = false>
struct Cube : torch::autograd::Function<Cube<raw, normalises>> {
  static Tensor forward(AutogradContext* ctx, const Tensor& x) {
    ctx->save_for_backward({x});
    return raw ? raw_cube(x) : x.mul(x).mul(x);
  }
  static variable_list backward(AutogradContext* ctx, variable_list cotangents) {
    Tensor x = ctx->get_saved_variables()[0];
    Tensor scale = normalises ? cotangents[0].norm() : at::ones({}, x.options());
    return {x.mul(x).mul(cotangents[0].div(scale)).mul(6).mul(scale)};
  }
};

Tensor cube(const Tensor& x) { return Cube<true>::apply(x); }
Tensor aten_cube(const Tensor& x) { return Cube<false>::apply(x); }
Tensor normalising_cube(const Tensor& x) { return Cube<false, true>::apply(x); }

TORCH_LIBRARY(plait_kernels, m) { m.def("cube", cube); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("raw_cube", raw_cube);
  m.def("cube", cube);
  m.def("aten_cube", aten_cube);
  m.def("normalising_cube", normalising_cube);
}

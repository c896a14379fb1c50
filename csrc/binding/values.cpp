#include "values.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <numeric>

namespace robgrad {

std::vector<double> read_values(py::handle object, Name name, const std::vector<int64_t>& shape) {
  TensorReader reader;
  Tensor tensor = reader.read(object, name);
  if (tensor.device != 0) throw py::value_error(tensor.describe("device") + ", not the CPU");
  if (!std::equal(shape.begin(), shape.end(), tensor.shape, tensor.shape + tensor.dims)) {
    throw py::value_error(tensor.describe("shape") + ", which does not fit the number of tasks");
  }
  if (item_size(tensor.dtype) == 2) tensor = reader.read(object.attr("double")(), name);
  std::vector<int> order(tensor.dims);
  std::iota(order.begin(), order.end(), 0);
  std::vector<double> values(tensor.size);
  if (tensor.dtype == Dtype::float64) {
    gather(tensor.walk(order), tensor.dtype, 0, tensor.size, values.data());
  } else {
    std::vector<float> narrow(tensor.size);
    gather(tensor.walk(order), tensor.dtype, 0, tensor.size, narrow.data());
    std::copy(narrow.begin(), narrow.end(), values.begin());
  }
  return values;
}

py::object to_tensor(const std::vector<double>& values, const std::vector<int64_t>& shape) {
  TensorReader reader;
  const Tensor tensor = reader.read(call(torch().new_float64, py::cast(shape)), {"result"});
  std::copy(values.begin(), values.end(), reinterpret_cast<double*>(tensor.data));
  return tensor.object;
}

}  // namespace robgrad

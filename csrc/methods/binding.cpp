// These calls take microseconds, so they pass NumPy arrays, which cost less to make than tensors.
#include "binding.h"

#include <pybind11/numpy.h>

#include <algorithm>

#include "../binding/operands.h"
#include "methods.h"

namespace robgrad {
namespace {

template <typename Value>
using ArrayOf = py::array_t<Value, py::array::c_style | py::array::forcecast>;
using Array = ArrayOf<double>;
using Integers = ArrayOf<int64_t>;

void require(bool holds, const char* message) {
  if (!holds) throw py::value_error(message);
}

Matrix as_matrix(const Array& array) {
  require(array.ndim() == 2 && array.shape(0) == array.shape(1), "gram must be square");
  return {array.data(), static_cast<int>(checked_tasks(array.shape(0), "gram"))};
}

Vector as_vector(const Array& array, py::ssize_t size) {
  require(array.ndim() == 1 && array.size() == size && size > 0, "expected one value per task");
  return {array.data(), array.data() + size};
}

const int64_t* as_orders(const Integers& orders, int size) {
  const auto valid = [&](int64_t task) { return task >= 0 && task < size; };
  require(orders.size() == size * size &&
              std::all_of(orders.data(), orders.data() + orders.size(), valid),
          "expected one order of the tasks per task");
  return orders.data();
}

uint64_t& as_stream(Integers& stream) {
  require(stream.size() == 1, "a random stream is one integer");
  return *reinterpret_cast<uint64_t*>(stream.mutable_data());
}

Array to_array(const Vector& values) {
  Array array(static_cast<py::ssize_t>(values.size()));
  std::copy(values.begin(), values.end(), array.mutable_data());
  return array;
}

}  // namespace

void bind_methods(py::module_& module) {
  module.def("cagrad",
             [](const Array& gram, double c) { return to_array(cagrad(as_matrix(gram), c)); });
  module.def("fair_weights", [](const Array& gram, double alpha, double noise) {
    return to_array(fair_weights(as_matrix(gram), alpha, noise));
  });
  module.def("softmax", [](const Array& values, double temperature) {
    return to_array(softmax(as_vector(values, values.size()), temperature));
  });
  module.def("dual_cone", [](const Array& gram, const Array& lower, double ridge, bool separately) {
    const Matrix matrix = as_matrix(gram);
    return to_array(dual_cone(matrix, as_vector(lower, matrix.size), ridge, separately));
  });
  module.def("pcgrad", [](const Array& gram, const Integers& orders) {
    const Matrix matrix = as_matrix(gram);
    return to_array(pcgrad(matrix, as_orders(orders, matrix.size)));
  });
  module.def("gradvac", [](const Array& gram, const Integers& orders, double beta, Array targets) {
    const Matrix matrix = as_matrix(gram);
    require(as_matrix(targets).size == matrix.size, "targets must have the shape of gram");
    Array updated({matrix.size, matrix.size}, targets.data());
    const Vector weights =
        gradvac(matrix, as_orders(orders, matrix.size), beta, updated.mutable_data());
    return py::make_tuple(to_array(weights), updated);
  });
  module.def("project_onto_simplex", [](const Array& point) {
    return to_array(project_onto_simplex(as_vector(point, point.size())));
  });
  module.def("sdmgrad", [](const Array& products, const Array& point, double shift, double rate,
                           double momentum, int steps) {
    const Matrix matrix = as_matrix(products);
    return to_array(sdmgrad(matrix, as_vector(point, matrix.size), shift, rate, momentum, steps));
  });
  module.def("random_seed", [](Integers stream) { return random_bits(as_stream(stream)); });
  module.def("random_softmax", [](Integers stream, int64_t tasks) {
    return to_array(random_softmax(as_stream(stream), checked_tasks(tasks, "losses")));
  });
  module.def("random_orders", [](Integers stream, int64_t tasks) {
    const int size = checked_tasks(tasks, "losses");
    Integers orders({size, size});
    for (int i = 0; i < size; ++i) random_order(as_stream(stream), orders.mutable_data(i), size);
    return orders;
  });
}

}  // namespace robgrad

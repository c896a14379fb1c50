#include "overlap.h"

#include <algorithm>
#include <numeric>

namespace robgrad {
namespace {

struct Range {
  uintptr_t begin;
  uintptr_t end;
  Placed placed;
};

Range range_of(const Placed& placed) {
  const Tensor& tensor = *placed.tensor;
  const auto begin = reinterpret_cast<uintptr_t>(tensor.data);
  return {begin, begin + tensor.extent, placed};
}

// True if each stride steps over everything that the narrower ones reach.
bool elements_are_distinct(const Tensor& tensor) {
  const std::vector<int> order = tensor.memory_order();
  int64_t reach = 0;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (tensor.shape[*dim] > 1 && tensor.strides[*dim] <= reach) return false;
    reach += (tensor.shape[*dim] - 1) * tensor.strides[*dim];
  }
  return true;
}

// Two columns of one matrix span the same addresses, and yet share no element.
bool interleaved(const Range& a, const Range& b) {
  const Dtype dtype = a.placed.tensor->dtype;
  if (dtype != b.placed.tensor->dtype) return false;
  int64_t period = 0;
  for (const Tensor* tensor : {a.placed.tensor, b.placed.tensor}) {
    for (int dim = 0; dim < tensor->dims; ++dim) {
      if (tensor->shape[dim] > 1) period = std::gcd(period, tensor->strides[dim]);
    }
  }
  const int64_t gap = (std::max(a.begin, b.begin) - std::min(a.begin, b.begin)) / item_size(dtype);
  return period > 0 && gap % period != 0;
}

void check_pair(const Range& output, const Range& other) {
  if (output.end <= other.begin || other.end <= output.begin || interleaved(output, other)) return;
  const Tensor &written = *output.placed.tensor, &read = *other.placed.tensor;
  const bool same_block = output.placed.block == other.placed.block;
  if (same_block && output.begin == other.begin && written.same_strides(read)) return;
  throw py::value_error(written.name.str() + " overlaps " + read.name.str() +
                        " in memory. It must be separate, or be exactly one of the gradients " +
                        "that are summed into it");
}

// std::upper_bound without its branches, which scattered addresses make unpredictable.
size_t count_at_most(const std::vector<uintptr_t>& sorted, uintptr_t value) {
  if (sorted.empty()) return 0;
  size_t first = 0;
  for (size_t count = sorted.size(); count > 1; count -= count / 2) {
    first += sorted[first + count / 2 - 1] <= value ? count / 2 : 0;
  }
  return first + (sorted[first] <= value);
}

}  // namespace

void check_overlap(const std::vector<Placed>& outputs, const std::vector<Placed>& inputs) {
  std::vector<Range> ranges;
  for (const Placed& output : outputs) {
    if (output.tensor->size == 0) continue;
    if (!elements_are_distinct(*output.tensor)) {
      throw py::value_error(output.tensor->name.str() + " overlaps itself in memory, as an " +
                            "expanded tensor does");
    }
    ranges.push_back(range_of(output));
  }
  std::sort(ranges.begin(), ranges.end(),
            [](const Range& a, const Range& b) { return a.begin < b.begin; });
  std::vector<uintptr_t> reach;  // the furthest end so far: no earlier range can get past it
  for (const Range& range : ranges) {
    reach.push_back(std::max(range.end, reach.empty() ? 0 : reach.back()));
  }

  const auto check = [&](const Range& other) {
    size_t i = count_at_most(reach, other.begin);
    for (; i < ranges.size() && ranges[i].begin < other.end; ++i) check_pair(ranges[i], other);
  };
  for (const Range& range : ranges) check(range);
  for (const Placed& input : inputs) {
    if (input.tensor->size > 0) check(range_of(input));
  }
}

}  // namespace robgrad

#include "auto_qp.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "active_set.h"
#include "simplex_qp.h"

namespace robgrad {
namespace {

using Vector = std::vector<double>;

constexpr double kDecay = 0.9;
constexpr double kSpike = 10;
constexpr double kLeastRemaining = 1e-4;
constexpr double kAverageFloor = 0.5;
constexpr double kPeakFloor = 0.01;
constexpr double kDemandPower = -0.2;
constexpr double kMomentum = 0.8;
constexpr double kBeta = 0.5;
constexpr double kRidge = 0.25;
constexpr double kLeastRidge = 0.01;
constexpr double kLengthRate = 0.01;

double sum(const Vector& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double quadratic_form(const Vector& matrix, const Vector& x) {
  double total = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    total += x[i] * std::inner_product(x.begin(), x.end(), &matrix[i * x.size()], 0.0);
  }
  return total;
}

// A moving average that starts at the first non-zero value, and its highest point.
void track(double value, double& mean, double& peak) {
  mean = peak > 0 ? kDecay * mean + (1 - kDecay) * std::min(value, kSpike * peak) : value;
  peak = std::max(peak, mean);
}

// RobGrad's QP on the scaled gradients, with each task's demand in the place of its loss.
Vector solve_shares(const Vector& scaled_gram, const Vector& remaining, const Vector& priority,
                    const double* previous) {
  const size_t tasks = priority.size();
  const double mean_priority = sum(priority) / tasks;
  Vector anchor(tasks), demands(tasks);
  for (size_t i = 0; i < tasks; ++i) {
    anchor[i] = kMomentum * previous[i] + (1 - kMomentum) * priority[i] / mean_priority;
    demands[i] = priority[i] * std::pow(remaining[i], kDemandPower);
  }
  const double total = sum(anchor);
  for (double& share : anchor) share /= total;
  const double unit = quadratic_form(scaled_gram, anchor) / dot(anchor, demands);
  for (double& demand : demands) demand *= unit;
  return simplex_qp(scaled_gram.data(), {demands, anchor, Vector(tasks, 1.0), 1.0, kBeta});
}

void track_length(const Vector& gram, size_t tasks, AutoState& state) {
  double square = sum(gram);
  for (size_t i = 0; i < tasks; ++i) square += kRidge * gram[i * tasks + i];
  double length = std::sqrt(square) / tasks;
  if (state.length > 0) length = std::min(length, kSpike * state.length);
  state.steps += 1;
  const double rate = std::max(1 / state.steps, kLengthRate);
  state.length += rate * (length - state.length);
}

double direction_length(const Vector& scaled_gram, const Vector& shares) {
  const size_t tasks = shares.size();
  double longest = 0, square = quadratic_form(scaled_gram, shares);
  for (size_t i = 0; i < tasks; ++i) longest = std::max(longest, scaled_gram[i * tasks + i]);
  for (size_t i = 0; i < tasks; ++i) {
    const double part = longest > 0 ? scaled_gram[i * tasks + i] / longest : 1;
    square += kRidge * std::max(part, kLeastRidge) * shares[i] * shares[i];
  }
  return std::sqrt(square);
}

}  // namespace

Vector auto_qp(const double* entries, const AutoProblem& problem, AutoState& state) {
  const size_t tasks = problem.losses.size();
  const auto row = [&](AutoRow index) { return &state.averages[index * tasks]; };
  Vector gram(entries, entries + tasks * tasks);
  for (double& entry : gram) entry /= problem.gradient_scale * problem.gradient_scale;
  if (!all_finite(gram) || !all_finite(problem.losses)) return Vector(tasks, NAN);
  track_length(gram, tasks, state);

  Vector remaining(tasks), inverse_scales(tasks);
  for (size_t i = 0; i < tasks; ++i) {
    double &mean_norm = row(kMeanNorms)[i], &peak_norm = row(kPeakNorms)[i];
    double &mean_loss = row(kMeanLosses)[i], &peak_loss = row(kPeakLosses)[i];
    const double norm = std::sqrt(gram[i * tasks + i]);
    track(norm, mean_norm, peak_norm);
    track(std::abs(problem.losses[i]), mean_loss, peak_loss);
    remaining[i] = peak_loss > 0 ? std::max(mean_loss / peak_loss, kLeastRemaining) : 1;
    const double scale =
        std::max({norm, kAverageFloor * mean_norm, kPeakFloor * peak_norm * remaining[i]});
    inverse_scales[i] = scale == 0 ? 0 : 1 / scale;
  }
  for (size_t i = 0; i < tasks; ++i) {
    for (size_t j = 0; j < tasks; ++j) {
      gram[i * tasks + j] = gram[i * tasks + j] * inverse_scales[i] * inverse_scales[j];
    }
  }

  const Vector shares = solve_shares(gram, remaining, problem.priority, row(kShares));
  const double stretch =
      state.length * sum(problem.priority) / tasks / direction_length(gram, shares);
  Vector weights(tasks);
  for (size_t i = 0; i < tasks; ++i) {
    row(kShares)[i] = tasks * shares[i];
    weights[i] = inverse_scales[i] == 0 ? 1.0 / tasks : stretch * shares[i] * inverse_scales[i];
  }
  return weights;
}

}  // namespace robgrad

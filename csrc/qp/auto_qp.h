// AutoRobGrad's rule for aim="all". robgrad_fast/reference/_auto.py explains the constants.
#pragma once

#include <vector>

namespace robgrad {

// The rows of AutoState::averages.
enum AutoRow { kShares, kMeanNorms, kPeakNorms, kMeanLosses, kPeakLosses, kAutoRows };

struct AutoState {
  std::vector<double> averages;  // row-major, with one column per task
  double length;                 // the mean length of the plain mean's gradient
  double steps;
};

struct AutoProblem {
  std::vector<double> losses;
  std::vector<double> priority;
  double gradient_scale;  // a factor that the gradients have and the losses lack
};

// Returns the weights and advances `state`. `gram` is row-major. The weights are NaN if any input
// is not finite.
std::vector<double> auto_qp(const double* gram, const AutoProblem& problem, AutoState& state);

}  // namespace robgrad

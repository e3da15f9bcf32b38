#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "harness/probe/probe.h"

namespace misstep::probe {

/// Follows each trainable parameter until it has had a gradient and has moved.
class ParameterLog {
 public:
  ParameterLog(const Subject& subject, at::Device device, MemoryMeter& meter);
  ~ParameterLog();
  ParameterLog(const ParameterLog&) = delete;
  ParameterLog& operator=(const ParameterLog&) = delete;

  /// After each step or skip.
  void window_ended(bool applied, double lr);
  /// It calls nothing of LibTorch's.
  [[nodiscard]] std::vector<history::Parameters> groups() const;
  /// The places, among the subject's parameters, of those that no gradient has reached.
  [[nodiscard]] std::vector<std::size_t> starved() const;

 private:
  struct Followed {
    at::Tensor tensor;
    std::string name;
    history::Parameters fate;
    std::string first_digest;
    unsigned hook = 0;
    bool reached = false;  ///< In this window.
  };

  void follow(Followed& parameter);

  std::deque<Followed> parameters_;  ///< The optimizer's come first.
  Summariser summariser_;
  MemoryMeter& meter_;
  std::int64_t updates_ = 0;
};

}  // namespace misstep::probe

#pragma once

#include <cstdint>
#include <cstdio>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/scenario/scenario.h"

namespace misstep {

enum class BatchState : std::uint8_t { ok, split, bad_loss, bad_gradient, out_of_memory, unfinished };
template <>
inline constexpr auto kNames<BatchState> =
    name_list("ok", "split", "bad_loss", "bad_gradient", "out_of_memory", "unfinished");

struct BatchResult {
  int rank = 0;
  BatchState state = BatchState::ok;
  std::int64_t batch = 0;
  std::int64_t units = 0;
  std::optional<double> weight;  ///< The factor on the batch's mean loss, before clipping.
  std::optional<double> loss;
  std::uint32_t fault_bits = 0;
  std::int64_t samples = 0;

  void add_fault(FaultKind kind) { fault_bits |= 1U << static_cast<unsigned>(kind); }
  [[nodiscard]] std::vector<FaultKind> faults() const;
};

/// As rank 0 saw it.
struct WindowSummary {
  std::int64_t index = 0;
  bool applied = false;
  double scale = 1;
  std::optional<double> lr;
  std::optional<double> gradient_norm;  ///< Of an applied window: unscaled, before clipping.
  std::int64_t peak_bytes = 0;          ///< The largest rank's, within this window.
};

struct WindowRow : WindowSummary {
  std::vector<BatchResult> batches;
};

/// A run's windows, which are the only part of a result that grows with the run. Past a megabyte they go to a
/// nameless temporary file, so that memory stays bounded.
class WindowLog {
 public:
  void add(const WindowRow& window);
  void for_each(const std::function<void(const WindowRow&)>& visit) const;

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::int64_t applied() const { return applied_; }

 private:
  std::string recent_;
  std::shared_ptr<std::FILE> file_;
  std::vector<std::size_t> block_bytes_;
  std::int64_t size_ = 0;
  std::int64_t applied_ = 0;
};

}  // namespace misstep

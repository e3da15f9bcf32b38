#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "trainer/diagnose/value_range.h"
#include "trainer/model.h"

namespace misstep {

/// An operation that made a non-finite value.
struct Culprit {
  std::string op;  ///< Such as "aten::log", or "aten::div in SqrtBackward0".
  bool backward = false;
  /// The next output that the model names, or "loss" after the last. If the model names none, the owner of a parameter
  /// that the operation reads, or else "after" the last such owner.
  std::string module;
  std::vector<ValueRange> inputs;
  /// An earlier operation whose non-finite value had been harmless until this one read it.
  std::string fed_by;
  /// It read a NaN or +inf that was there before the trace began, as in a batch or a weight.
  bool inherited = false;
  std::int64_t ordinal = 0;  ///< Its place among the traced operations.
};

/// Follows non-finite values through every ATen operation on this thread, for as long as it lives.
///
/// Many are harmless: a mask, the branch that `where` drops, the padding in CTC's table. So an operation that makes
/// one is only a suspect. Its mark travels with the value, and `blame` reads it off a tensor that had to be finite.
class Tracer {
 public:
  /// With `break_at`, it raises SIGTRAP just before the operation of that ordinal.
  explicit Tracer(const std::vector<Parameter>& parameters, std::optional<std::int64_t> break_at = std::nullopt);
  ~Tracer();
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  /// The operations since the last call belong to `module`.
  void name_output(std::string_view module);
  void begin_backward();
  /// Nothing if the tensor is finite.
  [[nodiscard]] std::optional<Culprit> blame(const at::Tensor& tensor) const;

  class State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace misstep

#pragma once

// Runs one recorded pass again, and finds out what made it non-finite.

#include <cstdint>
#include <optional>
#include <vector>

#include "trainer/data.h"
#include "trainer/diagnose/tracer.h"
#include "trainer/model.h"
#include "trainer/policy.h"

namespace misstep {

/// With the model's weights and buffers, all that a forward and backward pass depends on.
struct RecordedPass {
  Batch data;
  std::int64_t batch = 0;
  std::int64_t first_sample = 0;   ///< Above 0 for a later part of a split batch.
  std::uint64_t seed = 0;          ///< Of the default generator.
  std::optional<double> gradient;  ///< What entered the loss, with its scale. Unset: only the forward pass is run.
};

struct TraceOptions {
  bool outputs_must_be_finite = false;  ///< Those that the model names. Otherwise only the loss and the gradients.
  std::optional<std::int64_t> break_at;
};

/// Nothing if the pass stays finite. It moves the model's buffers as the pass did, and leaves all else as it was.
std::optional<Culprit> find_culprit(const Model& model, Precision precision, const RecordedPass& pass,
                                    const TraceOptions& options = {});

struct Diagnosis {
  Culprit culprit;
  /// Places in the batch. Each gives the same failure alone or, if none does, the batch is finite without it.
  std::vector<std::int64_t> samples;
  // On the same weights and batch, without the loss scale.
  bool survives_fp32 = false;
  bool survives_bf16 = false;
};

/// Like `find_culprit`, but leaves the buffers as they were if it finds one. `scale` is the loss scale of the pass.
std::optional<Diagnosis> diagnose(const Model& model, Precision precision, const RecordedPass& pass, double scale);

}  // namespace misstep

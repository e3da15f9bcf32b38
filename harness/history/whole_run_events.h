#pragma once

// What a probe records beside the batches and the updates: parameters, modes, evaluations, data and saves.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/scenario/policy_names.h"

namespace misstep::history {

/// The user's file and line. If a library did the work, its own follow in brackets.
using Source = std::optional<std::string>;

/// The probe stops counting what happens to a parameter there, so that many fare alike.
inline constexpr std::int64_t kMostCounted = 8;

/// Trainable parameters that fared alike over the whole run.
struct Parameters {
  std::vector<std::string> names;  ///< Of the first few.
  std::int64_t count = 0;
  Precision precision = Precision::fp32;
  bool in_model = true;
  bool training = true;         ///< The mode of their modules.
  std::int64_t optimizers = 0;  ///< That hold them.
  std::int64_t listed = 0;      ///< The most times in one of those.
  std::int64_t gradients = 0;   ///< Updates before which backward reached them.
  bool nonzero = false;         ///< Some gradient was.
  std::int64_t calls = 0;       ///< Of their optimizers.
  std::int64_t steps = 0;       ///< Those calls with such a gradient, and a rate above zero.
  std::int64_t resets = 0;      ///< Calls that found the state gone, and the weights as they were left.
  bool moved = false;
  bool zeros = false;                 ///< They are matrices of zeros.
  std::optional<std::string> behind;  ///< An operation without a slope, through which alone the loss reaches them.
  Source source;                      ///< Where the optimizer was made.
};

/// The layers of one kind that a call of a model ran.
enum class Layers { absent, on, off, mixed };

/// A call of a model that backward went through. It is recorded where it differs from the last one at its site.
struct Mode {
  std::int64_t batch = 0;
  std::string site;
  bool training = true;  ///< The model's own flag.
  Layers dropout = Layers::absent;
  Layers batch_norm = Layers::absent;
  std::int64_t trainable = 0;  ///< Tensors.
  bool after_evaluation = false;
  Source source;
};

/// An evaluation: calls of a model between two batches, with no backward pass, whose outputs were compared with
/// targets.
struct Metric {
  std::int64_t batch = 0;           ///< The last to begin.
  double value = 0;                 ///< The mean of those comparisons, which need not be the script's own figure.
  bool has_loss = false;            ///< Otherwise it only counts matches.
  Layers dropout = Layers::absent;  ///< Leaving out what is on in order to sample, as in MC dropout.
  Layers batch_norm = Layers::absent;
  Source source;
  std::optional<std::int64_t> units;  ///< Set if `value` is the very mean that the loop goes on with.
};

/// One of the first passes over a data loader that was trained on.
struct LoaderPass {
  std::int64_t batch = 0;            ///< The first that drew from it.
  std::int64_t series = 0;           ///< Tells one data set, and one model, from another.
  std::optional<std::int64_t> size;  ///< Of a data set with indices.
  std::int64_t batch_size = 1;
  std::int64_t workers = 0;
  bool complete = false;  ///< It ran out, and all of it is listed.
  bool shuffles = false;
  bool replacement = false;
  std::optional<std::int64_t> shards;  ///< Of its DistributedSampler.
  std::vector<std::int64_t> indices;
  std::vector<std::int64_t> rows;   ///< Digests of the first samples, for a stream or with several ranks.
  std::vector<std::int64_t> draws;  ///< For each worker and generator: a digest of its way through the first batch.
  Source source;
  std::optional<bool> shortened;  ///< The probe ended it early.
};

/// The `site` of the built-in trainer's save of its best weights.
inline constexpr const char* kSiteOfBest = "best";

/// A save that holds the weights.
struct WeightsSaved {
  std::int64_t batch = 0;        ///< The last to begin.
  std::int64_t evaluations = 0;  ///< So far.
  std::string site;
  // Of the run's good checkpoints.
  std::int64_t earlier = 0;  ///< Those that there were when the batch began.
  std::int64_t intact = 0;   ///< Those that were whole while this one was written.
  bool in_place = false;     ///< It was written into one of the earlier ones.
  bool displaces = false;    ///< One of them is gone, after the clean-up.
  std::int64_t left = 0;     ///< After the clean-up, with this one if it is good.
};

/// A `state_dict()` that was kept without a copy, and saved or loaded back once the weights had changed under it.
struct StaleState {
  std::int64_t taken_after = 0;  ///< A batch, as is the next.
  std::int64_t used_after = 0;
  Source source;  ///< Where it was taken.
};

}  // namespace misstep::history

template <>
inline constexpr auto misstep::kNames<misstep::history::Layers> = misstep::name_list("absent", "on", "off", "mixed");

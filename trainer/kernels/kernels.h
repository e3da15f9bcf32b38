#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "trainer/kernels/guard.h"

namespace misstep::kernels {

enum class Optimizer : std::int32_t { adamw, sgd };

/// A run of elements with one learning rate and one weight decay.
struct Group {
  std::size_t begin = 0;
  std::size_t end = 0;
  double lr = 0;
  double weight_decay = 0;
};

/// One optimizer step over flat buffers, with the arithmetic of torch.optim.AdamW and torch.optim.SGD.
struct Update {
  Optimizer optimizer = Optimizer::adamw;
  float* weights = nullptr;
  float* gradients = nullptr;
  float* first_moment = nullptr;   ///< SGD's momentum buffer too; null for SGD without momentum.
  float* second_moment = nullptr;  ///< AdamW only.
  float* ema = nullptr;            ///< Null without an EMA.
  std::span<const Group> groups;   ///< Host memory. The groups are disjoint and cover the buffers.
  std::int64_t step = 1;           ///< This update's number among the applied ones, from 1.
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  double ema_decay = 0;
  bool keeps_gradients = false;  ///< They are only read, for a caller whose next write replaces them.
};

inline constexpr std::size_t kSketchSize = 32;

/// What the recorder keeps of a buffer.
struct Summary {
  /// Linear in the buffer: the element at position p goes, with a sign that depends on p alone, to slot p % 32.
  double sketch[kSketchSize];
  double sum_squares;
  std::int64_t nonfinite;
  std::uint64_t digest;  ///< Of every element's bits and position.
};

/// The passes over flat buffers, and the scalar decisions between them.
///
/// Every pointer and float span is device memory. No call allocates, and none waits for the device. Results do not
/// depend on the number of threads.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// The size of the `scratch` that `measure` and `summarise` need for up to `count` elements. Never 0.
  [[nodiscard]] virtual std::size_t scratch_bytes(std::size_t count) const = 0;

  /// Counts the non-finite elements and sums the squares. The sum is finite whenever every element is.
  virtual void measure(std::span<const float> gradients, void* scratch, GradientStats* stats) const = 0;

  /// Zeroes `gradients` if `stats` counts a non-finite element.
  virtual void clear_if_nonfinite(std::span<float> gradients, const GradientStats* stats) const = 0;

  /// If `decision->apply`, steps on the gradients times `decision->factor` and moves the EMA toward the new weights.
  /// Zeroes the gradients either way, unless `update` keeps them.
  virtual void update(const Update& update, const Decision* decision) const = 0;

  /// Adds `values`, which start at `position` (a multiple of 32), to `summary`. All four fields are sums, so the
  /// pieces of a buffer may come in separate calls.
  virtual void summarise(std::span<const float> values, std::size_t position, void* scratch,
                         Summary* summary) const = 0;

  // The functions of guard.h, run on the device.
  virtual void note_loss(GuardState* state, const float* loss, double units) const = 0;
  virtual void cast_ballot(const GuardState* state, const GradientStats* stats, const Tally& tally, Ballot* ballots,
                           int rank, int ranks) const = 0;
  virtual void decide(const GuardRules& rules, const Ballot* ballots, const GradientStats* stats, GuardState* state,
                      Decision* decision) const = 0;
};

/// How a gradient enters its sum.
enum class Store : std::int32_t {
  add,
  replace,          ///< Gives the bits of adding to zeros, and does not read the sum.
  replace_uncached  ///< The same, for a sum that would leave the cache before its next use.
};

/// Also measures gradients as they are accumulated, while they are in the cache, which saves the pass of `measure`.
class FusedKernels : public Kernels {
 public:
  /// How many `parts` `accumulate` writes for `count` elements.
  [[nodiscard]] virtual std::size_t part_count(std::size_t count) const = 0;

  /// Stores `gradient` into as many elements of `sum`. The `parts` then add up to the stats of those elements.
  virtual void accumulate(std::span<const float> gradient, Store store, float* sum, GradientStats* parts) const = 0;

  virtual void add_up(std::span<const GradientStats> parts, GradientStats* stats) const = 0;
};

/// Plain loops: the definition that the other back ends are tested against.
std::unique_ptr<FusedKernels> reference_kernels();

/// Vectorised for the processor that runs it, on up to `threads` threads.
std::unique_ptr<FusedKernels> cpu_kernels(int threads);

/// Launches on the cudaStream_t that `current_stream` returns at each call. Linked from `misstep_kernels_cuda`.
std::unique_ptr<FusedKernels> cuda_kernels(void* (*current_stream)());

}  // namespace misstep::kernels

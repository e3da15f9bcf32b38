#pragma once

// What a gradient is made of: which backward passes it holds, each with a factor.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/history/events.h"

namespace misstep::checker {

/// One backward pass's gradient for one optimizer's parameters, and what became of it.
struct Contribution {
  struct Clearing {
    std::int64_t noticed_at = 0;
    history::Source source;
  };
  struct Use {
    std::int64_t window = 0;
    std::int64_t batch = 0;
    history::Source source;
    std::optional<std::int64_t> optimizer;

    /// Where the history does not number the optimizers, their lines tell them apart.
    [[nodiscard]] bool by_same_optimizer(const Use& other) const {
      return optimizer && other.optimizer ? optimizer == other.optimizer : source == other.source;
    }
  };

  int rank = 0;
  std::int64_t batch = 0;
  std::int64_t ordinal = 0;  ///< Among the rank's passes.
  std::int64_t units = 0;
  std::int64_t samples = 0;
  double scale = 1;
  double seed = 0;  ///< The gradient that entered the loss.
  std::string site;
  bool one_term = true;
  bool linear = true;
  bool completed = true;
  bool empty = false;  ///< Exactly zero, so that nothing can show whether it was kept.
  double weighted_units = 0;

  std::optional<Clearing> cleared;  ///< Before any update saw it.
  std::optional<Use> used;          ///< The first update that did.

  /// It still waits for an update.
  [[nodiscard]] bool pending() const { return !empty && !cleared && !used; }
};

struct Share {
  std::shared_ptr<Contribution> of;
  double factor = 1;
};

/// Copying one, adding a pass and multiplying take constant time, because a window may hold very many passes.
class Composition {
 public:
  void add(std::shared_ptr<Contribution> contribution);
  void multiply(double factor);
  /// Adds another rank's.
  void merge(const Composition& other);

  [[nodiscard]] std::vector<Share> shares() const;
  /// What is left of it once the gradient has been zeroed.
  [[nodiscard]] Composition cleared() const;
  /// What a later update would find of it, if the gradient is not zeroed.
  [[nodiscard]] Composition after_update() const;

  /// False once a non-finite value, a failed pass or a change that is not linear has hidden the factors.
  bool measured = true;
  bool repaired = false;                      ///< It was non-finite, and the loop made it finite.
  std::optional<std::int64_t> broken_at;      ///< The batch at which a finite gradient changed in an unknown way.
  std::shared_ptr<const history::Clip> clip;  ///< The last one. Its own factor is left out of the shares.
  double since_clip = 1;
  double since_backward = 1;

 private:
  void assign(std::vector<Share> shares);
  [[nodiscard]] std::vector<Share> latest(bool empty) const;

  /// Shared with the copies, each of which owns a prefix. Its factors are relative to `factor_`.
  std::shared_ptr<std::vector<Share>> log_;
  std::size_t count_ = 0;
  double factor_ = 1;
};

}  // namespace misstep::checker

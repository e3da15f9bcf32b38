#pragma once

#include <memory>

#include "harness/history/events.h"
#include "harness/history/run_folder.h"

namespace misstep::probe {

/// Where a probe's events go.
class Link {
 public:
  virtual ~Link() = default;

  virtual void record(const history::Event& event) = 0;
  /// Records a collective, and returns only if the rank may enter it.
  virtual void announce(const history::Collective& collective) { record(collective); }
  /// Waits to be killed. A rank that has ended stays, so that it cannot break a collective that a peer is finishing.
  [[noreturn]] virtual void halt() = 0;
  /// After a fault that kills the rank. By default the engine does that.
  virtual void die() { halt(); }
};

std::unique_ptr<Link> link_to_engine(const history::RunFolder& folder, int rank);

/// For a user's program, which says itself which rank it is. Events after its end are dropped.
std::unique_ptr<Link> link_from_program(const history::RunFolder& folder, int rank, int ranks);

}  // namespace misstep::probe

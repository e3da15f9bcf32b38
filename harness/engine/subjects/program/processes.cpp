#include "harness/engine/subjects/program/processes.h"

#include <fmt/format.h>

#include <algorithm>

namespace misstep::engine::program {

std::vector<int> Processes::descriptors() const {
  std::vector<int> numbers;
  numbers.reserve(processes_.size());
  for (const auto& process : processes_) numbers.push_back(process->descriptor());
  return numbers;
}

bool Processes::all_exited() const {
  return std::ranges::all_of(processes_, [](const auto& process) { return process->wait_status().has_value(); });
}

std::optional<history::End> Processes::end_of(int rank, Contact contact, const RankRecord& /*record*/) const {
  using history::Ending;
  if (contact == Contact::lost) return history::End{Ending::crashed, fmt::format("rank {} died", rank)};
  // The process may be a launcher, whose exit says nothing of a rank that can still speak for itself.
  const std::optional<int>& status = wait_status(rank < size() ? rank : 0);
  if (contact == Contact::open || !status) return std::nullopt;
  return history::End{*status == 0 ? Ending::completed : Ending::crashed, "it " + describe_exit(*status)};
}

void Processes::hang_up() const {
  for (const auto& process : processes_) process->hang_up();
}

}  // namespace misstep::engine::program

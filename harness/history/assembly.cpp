#include "harness/history/assembly.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace misstep::history {
namespace {

using Object = nlohmann::ordered_json;
/// An event's type and optimizer, and how many like it came before it in its batch.
using Moment = std::tuple<std::string, std::int64_t, int>;

struct Measured {
  const char* pointer;
  const char* quantity;  ///< Null if it lasts no longer than its event.
};

constexpr std::array kMeasured{
    Measured{"/before", "gradient"}, Measured{"/added", nullptr},           Measured{"/after", "gradient"},
    Measured{"/held", "gradient"},   Measured{"/state/weights", "weights"}, Measured{"/state/optimizer", "optimizer"},
    Measured{"/state/ema", "ema"},
};

const Object* parts_at(const Object& event, const Measured& measured) {
  const Object::json_pointer pointer(std::string(measured.pointer) + "/parts");
  return event.contains(pointer) ? &event.at(pointer) : nullptr;
}

class Total {
 public:
  void add(const Object& part) {
    constexpr int kHexadecimal = 16;
    const Object& norm = part.at("norm");
    squares_ += norm.is_number() ? std::pow(norm.get<double>(), 2) : norm == "inf" ? HUGE_VAL : std::nan("");
    nonfinite_ += part.at("nonfinite").get<std::int64_t>();
    digest_ += std::stoull("0" + part.at("digest").get<std::string>(), nullptr, kHexadecimal);
    if (!part.contains("sketch")) return;
    for (std::size_t i = 0; i < sketch_.size(); ++i) {
      const Object& slot = part["sketch"].at(i);
      sketch_[i] += slot.is_number() ? slot.get<double>() : std::nan("");
    }
  }

  [[nodiscard]] Object summary() const {
    const double norm = std::sqrt(squares_);
    Object whole{{"norm", std::isfinite(norm) ? Object(norm) : Object(std::isinf(norm) ? "inf" : "nan")},
                 {"nonfinite", nonfinite_},
                 {"digest", fmt::format("{:016x}", digest_)}};
    const auto is_finite = [](double slot) { return std::isfinite(slot); };
    if (nonfinite_ == 0 && sketch_ != Sketch{} && std::ranges::all_of(sketch_, is_finite)) whole["sketch"] = sketch_;
    return whole;
  }

 private:
  Sketch sketch_{};
  double squares_ = 0;
  std::int64_t nonfinite_ = 0;
  std::uint64_t digest_ = 0;
};

/// One rank's events, from the beginning of one batch to that of the next.
class RankBatch {
 public:
  explicit RankBatch(Stream stream) : stream_(std::move(stream)) {}

  /// False once there is nothing left.
  bool read_next() {
    events.clear();
    places_.clear();
    if (next_batch_) take(*std::exchange(next_batch_, std::nullopt));
    while (const auto line = stream_.next_line()) {
      Object event = Object::parse(*line);
      if (event.at("type") == "batch") {
        next_batch_ = std::move(event);
        return true;
      }
      take(std::move(event));
    }
    return !events.empty();
  }

  [[nodiscard]] const Object* at(const Moment& moment) const {
    const auto place = places_.find(moment);
    return place != places_.end() ? &events[place->second].second : nullptr;
  }

  /// A rank that has left out a clip or a step still holds what it last showed.
  [[nodiscard]] const Object* parts(const Moment& moment, const Measured& measured) const {
    if (const Object* event = at(moment)) return parts_at(*event, measured);
    if (measured.quantity == nullptr) return nullptr;
    const auto last = latest_.find({std::get<1>(moment), measured.quantity});
    return last != latest_.end() ? &last->second : nullptr;
  }

  std::vector<std::pair<Moment, Object>> events;

 private:
  void take(Object event) {
    Moment moment{event.at("type"), event.value("lane", std::int64_t{0}), 0};
    // Only events that are looked up are told apart, as a batch may have very many collectives.
    while (std::get<0>(moment) != "collective" && !places_.try_emplace(moment, events.size()).second)
      ++std::get<2>(moment);
    for (const Measured& measured : kMeasured) {
      const Object* parts = measured.quantity != nullptr ? parts_at(event, measured) : nullptr;
      if (parts != nullptr) latest_[{std::get<1>(moment), measured.quantity}] = *parts;
    }
    events.emplace_back(std::move(moment), std::move(event));
  }

  Stream stream_;
  std::optional<Object> next_batch_;
  std::map<Moment, std::size_t> places_;
  std::map<std::pair<std::int64_t, std::string>, Object> latest_;  ///< By optimizer and quantity.
};

Object whole_for(int rank, const std::vector<RankBatch>& ranks, const Moment& moment, const Measured& measured) {
  Total total;
  for (const RankBatch& holder : ranks) {
    const Object* parts = holder.parts(moment, measured);
    for (std::size_t i = 0; parts != nullptr && i < parts->size(); ++i) {
      const Object& named = (*parts)[i].at("ranks");
      if (std::find(named.begin(), named.end(), rank) != named.end()) total.add((*parts)[i]);
    }
  }
  return total.summary();
}

/// False if the event has nothing of its own, and the other rank did not get that far.
bool borrow(Object& event, const std::vector<RankBatch>& ranks, const Moment& moment) {
  const Object wanted = std::move(event["as_on"]);
  event.erase("as_on");
  const Object* lender = ranks.at(wanted.at("rank").get<std::size_t>()).at(moment);
  if (lender == nullptr) return event.at("type") != "loss";
  for (const std::string key : wanted.at("keys")) {
    if (lender->contains(key)) event[key] = (*lender)[key];
  }
  return true;
}

}  // namespace

void assemble(const History& parts, std::ostream& whole) {
  whole << encode(parts.header());
  std::vector<RankBatch> ranks;
  ranks.reserve(parts.ranks());
  for (int rank = 0; rank < parts.ranks(); ++rank) ranks.emplace_back(parts.stream(rank));
  for (bool any_left = true; std::exchange(any_left, false);) {
    for (RankBatch& rank : ranks) any_left |= rank.read_next();
    for (int rank = 0; rank < parts.ranks(); ++rank) {
      for (auto [moment, event] : ranks[rank].events) {
        if (event.contains("as_on") && !borrow(event, ranks, moment)) continue;
        for (const Measured& measured : kMeasured) {
          if (parts_at(event, measured) != nullptr)
            event[Object::json_pointer(measured.pointer)] = whole_for(rank, ranks, moment, measured);
        }
        whole << event.dump() << '\n';
      }
    }
  }
}

}  // namespace misstep::history

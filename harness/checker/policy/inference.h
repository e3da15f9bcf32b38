#pragma once

#include <map>
#include <string>
#include <vector>

#include "harness/checker/property.h"

namespace misstep::checker {

/// Puts a program's clean run, and its first answers to faults, in the terms of a scenario's `trainer` block.
class Inference {
 public:
  using Keys = std::map<std::string, std::vector<std::string>>;

  Inference(const CleanRun& clean, const Survey& survey, const RunEnd& end);

  /// Takes the first optimizer's windows in order.
  void see(const Evidence& evidence);
  /// As `Result::inferred` has them.
  [[nodiscard]] Keys keys() const;

 private:
  void infer_update();
  void infer_schedule();
  void see_scale(const RankWindow& rank, const Ruling& ruling);
  void infer_patience(Keys& keys) const;
  /// The first answer counts.
  template <typename Values>
  void offer(const std::string& key, const Values& values);
  template <typename Value>
  void offer_one(const std::string& key, const Value& value) {
    offer(key, std::vector{value});
  }

  const CleanRun& clean_;
  const Survey& survey_;
  const RunEnd& end_;
  Keys keys_;
  std::int64_t clean_windows_ = 0;  ///< Since the scale last moved.
  std::int64_t overflows_ = 0;      ///< Likewise.
  // From the first fault on.
  std::vector<std::int64_t> bad_losses_;
  std::int64_t bad_windows_ = 0;
  bool had_respite_ = false;  ///< A clean window came after a bad one.
};

}  // namespace misstep::checker

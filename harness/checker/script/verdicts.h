#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "harness/checker/result.h"

namespace misstep::checker::script {

/// What the rules find, by property. A warning leaves its property held.
class Verdicts {
 public:
  void exercised(std::string_view property) { exercised_.emplace(property); }
  void inconclusive(std::string_view property, std::string why) { doubts_.emplace(property, std::move(why)); }
  /// Only the first finding of each cause is kept. The rest are counted.
  void add(Finding finding);

  /// Fills in every property, and the findings with the errors first.
  void report(Result& result) const;

 private:
  std::set<std::string, std::less<>> exercised_;
  std::map<std::string, std::string, std::less<>> doubts_;
  std::vector<Finding> findings_;
};

}  // namespace misstep::checker::script

#include "harness/compare/alignment.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>
#include <string>

#include "harness/compare/operations.h"

namespace misstep::compare {
namespace {

using ::testing::ElementsAre;
using ::testing::Pair;

template <typename List>
auto aligned(const List& left, const List& right) {
  return align(left.size(), right.size(), [&](std::size_t i, std::size_t j) { return left[i] == right[j] ? 1 : 0; });
}

TEST(Alignment, AnInsertedItemDoesNotTakeItsNamesakesPlace) {
  EXPECT_THAT(aligned(std::string("abm"), std::string("mabm")), ElementsAre(Pair(0, 1), Pair(1, 2), Pair(2, 3)));
  EXPECT_THAT(aligned(std::string("ab"), std::string("cd")), ElementsAre());
}

TEST(Alignment, KeepsItsWayThroughListsOfSeveralStretches) {
  std::vector<int> left(3000);
  std::iota(left.begin(), left.end(), 0);
  std::vector<int> right = left;
  right.erase(right.begin() + 1000, right.begin() + 1100);
  EXPECT_EQ(aligned(left, right).size(), right.size());
}

TEST(Operations, ADamagedOrMissingLogGivesNothing) {
  EXPECT_FALSE(merge_operations({}));
  EXPECT_FALSE(merge_operations({R"({"data": [], )"}));
  EXPECT_FALSE(merge_operations({R"({"data": [], "was_compiled": false, "operations": [{}]})"}));
  EXPECT_TRUE(merge_operations({R"({"data": [], "was_compiled": false, "operations": []})"}));
}

}  // namespace
}  // namespace misstep::compare

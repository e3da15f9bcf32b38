#include <algorithm>
#include <cmath>

#include "harness/scenario/data_file.h"
#include "harness/support/encoding.h"
#include "tests/harness/fuzz/fuzzing.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace misstep;
  using fuzzing::demand;
  try {
    const Table table = parse_table(to_utf8(fuzzing::text_of(data, size), {"fuzz.csv"}), "fuzz.csv");
    demand(table.columns > 0 && !table.labels.empty(), "an empty table was accepted");
    demand(std::ssize(table.features) == table.columns * std::ssize(table.labels), "the table is ragged");
    demand(std::ranges::all_of(table.features, [](double x) { return std::isfinite(x); }), "a feature is not finite");
    demand(std::ranges::max(table.labels) + 1 == table.classes, "the classes are miscounted");
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}

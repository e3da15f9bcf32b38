#pragma once

// Random bytes rarely get past a JSON parser. These changes keep the syntax, and so reach the code behind it.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/harness/fuzz/fuzzing.h"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t max_size);

namespace misstep::fuzzing {

class JsonMutator {
 public:
  JsonMutator(std::string text, unsigned seed) : text_(std::move(text)), random_(seed) {}

  static std::size_t mutate(std::uint8_t* data, std::size_t size, std::size_t max_size, unsigned seed) {
    JsonMutator mutator(text_of(data, size), seed);
    if (!mutator.change() || mutator.text_.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
    std::ranges::copy(mutator.text_, data);
    return mutator.text_.size();
  }

 private:
  struct Span {
    std::size_t start;
    std::size_t size;
  };

  bool change() {
    const std::size_t kind = below(8);
    return kind != 0 && (kind < 3 ? change_line() : change_value());
  }

  bool change_line() {
    std::vector<Span> lines;
    for (std::size_t start = 0, end = 0; (end = text_.find('\n', start)) != std::string::npos; start = end + 1) {
      lines.push_back({start, end + 1 - start});
    }
    if (lines.empty()) return false;
    const Span line = lines[below(lines.size())];
    if (below(2) == 0) {
      text_.erase(line.start, line.size);
    } else {
      text_.insert(lines[below(lines.size())].start, text_.substr(line.start, line.size));
    }
    return true;
  }

  /// Gives a key an extreme value, or the value of another key.
  bool change_value() {
    constexpr auto kExtremes = std::to_array<std::string_view>({"0",
                                                                "1",
                                                                "2",
                                                                "3",
                                                                "-1",
                                                                "64",
                                                                "1000000",
                                                                "100000000",
                                                                "1000000000",
                                                                "2147483648",
                                                                "9007199254740992",
                                                                "18446744073709551615",
                                                                "1e308",
                                                                "1e-320",
                                                                "0.5",
                                                                R"("nan")",
                                                                R"("inf")",
                                                                R"("")",
                                                                "null",
                                                                "true",
                                                                "false",
                                                                "[]",
                                                                "{}"});
    std::vector<Span> values;
    for (std::size_t colon = 0; (colon = text_.find("\":", colon)) != std::string::npos;) {
      colon += 2;
      const std::size_t end = text_.find_first_of(",}[{\n", colon);
      if (end != std::string::npos && text_[end] != '[' && text_[end] != '{') values.push_back({colon, end - colon});
    }
    if (values.empty()) return false;
    const Span other = values[below(values.size())];
    const std::string value =
        below(3) == 0 ? text_.substr(other.start, other.size) : std::string(kExtremes[below(kExtremes.size())]);
    const Span chosen = values[below(values.size())];
    text_.replace(chosen.start, chosen.size, value);
    return true;
  }

  std::size_t below(std::size_t limit) { return random_() % limit; }

  std::string text_;
  std::mt19937 random_;
};

}  // namespace misstep::fuzzing

// Each fuzzer is a program of one file, and libFuzzer looks this name up in it.
// NOLINTNEXTLINE(readability-identifier-naming, misc-definitions-in-headers)
extern "C" std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t max_size,
                                               unsigned seed) {
  return misstep::fuzzing::JsonMutator::mutate(data, size, max_size, seed);
}

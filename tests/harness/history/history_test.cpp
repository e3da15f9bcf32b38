#include "harness/history/history.h"

#include <gmock/gmock.h>

#include <cmath>

namespace misstep::history {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

std::string with_header(const std::string& events) { return encode(Header{"2.10.0", "{}"}) + events; }

std::vector<std::int64_t> batches_in(const History& history, int rank) {
  std::vector<std::int64_t> numbers;
  Stream stream = history.stream(rank);
  while (const auto event = stream.next()) numbers.push_back(std::get<Batch>(*event).batch);
  return numbers;
}

TEST(Codec, WritesNonFiniteNumbersAsStringsAndReadsThemBack) {
  EXPECT_EQ(encode(1, Loss{-HUGE_VAL, Precision::fp16}),
            "{\"rank\":1,\"type\":\"loss\",\"value\":\"-inf\",\"precision\":\"fp16\"}\n");
  EXPECT_TRUE(std::isnan(std::get<Loss>(*decode(encode(0, Loss{std::nan("")}))).value));
  EXPECT_EQ(std::get<Loss>(*decode(encode(0, Loss{HUGE_VAL}))).value, HUGE_VAL);
}

TEST(Codec, KeepsAnyTextOnOneLine) {
  const std::string reason = "a \"quoted\"\nline \\ é";
  const std::string line = encode(0, End{Ending::crashed, reason});
  EXPECT_EQ(line.find('\n'), line.size() - 1);
  EXPECT_EQ(std::get<End>(*decode(line)).reason, reason);
}

TEST(History, SeparatesInterleavedRanksAndPassesOverWhatItDoesNotKnow) {
  const History history = History::from_text(with_header(
      encode(1, Batch{0}) + encode(0, Batch{0}) + "\n{\"rank\":0,\"type\":\"note\"}\n" +
      R"({"type": "batch", "batch": 5, "samples": 1, "units": 1, "data": "", "scale": 1, "new": 2, "rank": 1})" +
      "\r\n" + encode(0, Batch{3})));
  EXPECT_EQ(batches_in(history, 0), (std::vector<std::int64_t>{0, 3}));
  EXPECT_EQ(batches_in(history, 1), (std::vector<std::int64_t>{0, 5}));
}

TEST(History, NamesTheLineAndTheCauseOfDamage) {
  const auto refuses = [](const std::string& text, const char* message) {
    EXPECT_THAT([&] { batches_in(History::from_text(text), 0); }, ThrowsMessage<InputError>(HasSubstr(message)));
  };
  refuses("", "history:1: this is not a history");
  refuses(R"({"format": 3, "type": "history"})", "history:1: this history has format 3");
  refuses(with_header(encode(0, Batch{}) + R"({"rank":0,"type":"bat)"), "history:3: this line is not a JSON object");
  refuses(with_header(R"({"rank":0,"type":"batch","batch":-1})"), "history:2: \"batch\" must be a whole number");
  refuses(with_header(R"({"rank":0,"type":"batch"})"), "history:2: \"batch\" is missing");
  refuses(with_header(R"({"rank":99999999999})"), "history:2: the rank is too high");
  refuses(with_header("{\"x\":" + std::string(100000, '[')), "history:2: this line is nested too deeply");
}

}  // namespace
}  // namespace misstep::history

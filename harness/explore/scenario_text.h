#pragma once

// Scenarios as a person would write them: no key that only repeats its default.

#include <string>
#include <vector>

#include "harness/scenario/document.h"
#include "harness/scenario/fault.h"
#include "harness/support/json_writer.h"

namespace misstep::explore {

template <typename Value>
std::string json_of(const Value& value) {
  JsonWriter json;
  json.value(value);
  return json.take();
}

std::string json_of(const std::vector<Fault>& faults);

/// A whole file, with a line for each key at the top, and `about` first.
std::string text_of(Node document);

}  // namespace misstep::explore

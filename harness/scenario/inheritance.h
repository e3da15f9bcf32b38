#pragma once

// From a file to the documents of its scenarios: `extends`, then `matrix`, then the command line.

#include <filesystem>
#include <string>
#include <vector>

#include "harness/scenario/document.h"
#include "harness/scenario/suite.h"

namespace misstep {

/// A path as it is meant where it was written: from a file's folder, or from the working folder on the command line.
std::filesystem::path beside(const Place& written_at, const std::string& path);

/// The file laid over all that it extends. A name is not inherited.
Node load_with_bases(const std::filesystem::path& file);

struct Variant {
  Node document;
  std::string label;  ///< Such as "[trainer.precision=fp16]", or empty without a matrix.
};

/// One variant for each combination of the matrix. An override of one of its keys takes the place of that axis.
std::vector<Variant> expand(Node document, const std::vector<Override>& overrides);

}  // namespace misstep

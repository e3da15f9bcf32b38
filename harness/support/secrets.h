#pragma once

// Keeps tokens and passwords out of all that misstep prints or stores. Each is replaced by `<hidden:NAME>`.

#include <string>
#include <string_view>
#include <vector>

namespace misstep {

/// Hides what the environment or a command has shown to be a secret, and whatever else is written like one.
std::string hide_secrets(std::string_view text);

/// The same for a command's words, where an option may also name the word after it.
std::vector<std::string> hide_secrets(std::vector<std::string> words);

/// Puts back what this process has hidden, or else the value of the variable NAME, if it is set.
std::vector<std::string> reveal_secrets(std::vector<std::string> words);

/// The names of those in `text` that `reveal_secrets` cannot put back.
std::vector<std::string> missing_secrets(std::string_view text);

}  // namespace misstep

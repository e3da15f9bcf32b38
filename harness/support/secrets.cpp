#include "harness/support/secrets.h"

#include <fmt/format.h>
#include <secret_patterns.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <regex>
#include <sstream>

namespace misstep {
namespace {

constexpr std::string_view kHiddenStart = "<hidden:";
/// std::regex recurses for each character that it matches, so text is searched in pieces.
constexpr std::size_t kPieceBytes = 4096;
/// A shorter value is hidden where it is named, and not wherever its letters occur.
constexpr std::size_t kShortestSought = 6;

const std::vector<std::regex>& patterns(const std::string& kind) {
  static const auto kByKind = [] {
    std::map<std::string, std::vector<std::regex>> all;
    std::istringstream lines(kSecretPatterns);
    for (std::string first, rest; lines >> first && std::getline(lines, rest);) {
      if (first != "#") all[first].emplace_back(rest.substr(1));
    }
    return all;
  }();
  return kByKind.at(kind);
}

bool is(const std::string& kind, std::string_view text) {
  const std::string piece(text.substr(0, kPieceBytes));
  return std::ranges::any_of(patterns(kind), [&](const std::regex& each) { return std::regex_search(piece, each); });
}

/// `--hfToken` becomes `hf_token`.
std::string words_of_name(std::string_view name) {
  std::string words;
  for (unsigned char last = 0; const unsigned char c : name) {
    const bool parts = std::isalnum(c) == 0 || (std::isupper(c) != 0 && std::islower(last) != 0);
    if (parts && !words.empty() && !words.ends_with('_')) words += '_';
    if (std::isalnum(c) != 0) words += static_cast<char>(std::tolower(c));
    last = c;
  }
  return words;
}

bool names_secret(std::string_view name, std::string_view value, bool is_option) {
  const std::string words = words_of_name(name);
  if (value.empty() || !is("name", words) || is("harmless", words) || is("plain", value)) return false;
  std::error_code ignored;
  return (is_option || !is("vague", words) || is("unusual", value)) && !std::filesystem::exists(value, ignored);
}

void replace_all(std::string& text, const std::string& from, const std::string& to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size())
    text.replace(at, from.size(), to);
}

/// The secrets that this process has met.
class Vault {
 public:
  static Vault& shared() {
    static Vault vault;
    return vault;
  }

  std::string mark_for(std::string_view name, const std::string& value) {
    const std::lock_guard lock(mutex_);
    const auto known = std::ranges::find(by_name_, value, [](const auto& entry) { return entry.second; });
    if (known != by_name_.end()) return mark_of(known->first);
    std::string stem = words_of_name(name);
    std::ranges::transform(stem, stem.begin(), [](unsigned char c) { return static_cast<char>(std::toupper(c)); });
    std::string unique = stem;
    for (int copy = 2; !by_name_.emplace(unique, value).second; ++copy) unique = fmt::format("{}_{}", stem, copy);
    return mark_of(unique);
  }

  std::string hide_known(std::string text) {
    const std::lock_guard lock(mutex_);
    std::vector<std::pair<std::string, std::string>> known(by_name_.begin(), by_name_.end());
    // One may be a part of another.
    std::ranges::stable_sort(known, std::greater{}, [](const auto& entry) { return entry.second.size(); });
    for (const auto& [name, value] : known) {
      if (value.size() >= kShortestSought) replace_all(text, value, mark_of(name));
    }
    return text;
  }

  std::optional<std::string> value_of(const std::string& name) {
    const std::lock_guard lock(mutex_);
    if (const auto known = by_name_.find(name); known != by_name_.end()) return known->second;
    const char* variable = std::getenv(name.c_str());
    return variable != nullptr ? std::optional<std::string>(variable) : std::nullopt;
  }

  static std::string mark_of(const std::string& name) { return std::string(kHiddenStart) + name + ">"; }

 private:
  Vault() {
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string_view assignment = *entry;
      const std::string_view name = assignment.substr(0, assignment.find('='));
      const std::string value(assignment.substr(std::min(name.size() + 1, assignment.size())));
      if (value.size() >= kShortestSought && names_secret(name, value, /*is_option=*/true)) mark_for(name, value);
    }
  }

  std::mutex mutex_;
  std::map<std::string, std::string> by_name_;
};

std::string hide_written(std::string text) {
  for (const std::string kind : {"value", "option", "pair"}) {
    for (const std::regex& pattern : patterns(kind)) {
      std::smatch match;
      for (std::ptrdiff_t from = 0; std::regex_search(text.cbegin() + from, text.cend(), match, pattern);) {
        const std::string name = kind == "value" ? "secret" : match.str(1);
        const std::string value = match.str(match.size() - 1);
        from += match.position(match.size() - 1);
        const bool is_marked = std::string_view(text).substr(0, from).ends_with(kHiddenStart);
        if (is_marked || !names_secret(name, value, kind != "pair")) continue;
        const std::string mark = Vault::shared().mark_for(name, value);
        text.replace(from, value.size(), mark);
        from += std::ssize(mark);
      }
    }
  }
  return text;
}

std::vector<std::string> names_hidden_in(std::string_view text) {
  std::vector<std::string> names;
  for (std::size_t at = 0; (at = text.find(kHiddenStart, at)) != std::string_view::npos;) {
    at += kHiddenStart.size();
    names.emplace_back(text.substr(at, text.find('>', at) - at));
  }
  return names;
}

}  // namespace

std::string hide_secrets(std::string_view text) {
  if (text.empty()) return "";
  const std::string rest = Vault::shared().hide_known(std::string(text));
  std::string hidden;
  for (std::size_t at = 0; at < rest.size(); at += kPieceBytes) hidden += hide_written(rest.substr(at, kPieceBytes));
  return hidden;
}

std::vector<std::string> hide_secrets(std::vector<std::string> words) {
  for (std::size_t i = 0; i < words.size(); ++i) {
    std::string& word = words[i];
    const std::string name = word.substr(0, word.find_first_of("= \t\n/"));
    const bool is_option = name.starts_with('-');
    if (name.size() == word.size()) {
      if (i + 1 < words.size() && !words[i + 1].starts_with('-') && names_secret(name, words[i + 1], is_option))
        words[i + 1] = Vault::shared().mark_for(name, words[i + 1]);
    } else if (const std::string value = word.substr(name.size() + 1); word[name.size()] == '=') {
      // `TOKEN=... python train.py` is a shell's line, and not one value.
      const bool is_one_value = is_option || value.find(' ') == std::string::npos;
      if (is_one_value && names_secret(name, value, /*is_option=*/true))
        word.replace(name.size() + 1, value.size(), Vault::shared().mark_for(name, value));
    }
  }
  for (std::string& word : words) word = hide_secrets(word);
  return words;
}

std::vector<std::string> reveal_secrets(std::vector<std::string> words) {
  for (std::string& word : words) {
    for (const std::string& name : names_hidden_in(word)) {
      if (const auto value = Vault::shared().value_of(name)) replace_all(word, Vault::mark_of(name), *value);
    }
  }
  return words;
}

std::vector<std::string> missing_secrets(std::string_view text) {
  std::vector<std::string> names = names_hidden_in(text);
  std::erase_if(names, [](const std::string& name) { return Vault::shared().value_of(name).has_value(); });
  return names;
}

}  // namespace misstep

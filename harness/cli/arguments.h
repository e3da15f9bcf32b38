#pragma once

#include <optional>
#include <string>
#include <vector>

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace misstep::cli {

/// Where one command declares what it takes. It keeps the parser's header, which is slow to compile, out of their
/// files. The values are filled in when the command line is parsed, so they must outlive this.
class Arguments {
 public:
  explicit Arguments(CLI::App& command) : command_(&command) {}

  void flag(const std::string& name, bool& value, const std::string& help);
  void option(const std::string& name, const std::string& type, std::optional<std::string>& value,
              const std::string& help);
  void number(const std::string& name, std::optional<int>& value, int low, int high, const std::string& help);
  void repeatable(const std::string& name, const std::string& type, std::vector<std::string>& values,
                  const std::string& help);
  /// A required one.
  void positional(const std::string& name, std::string& value, const std::string& help);
  void positionals(const std::string& name, std::vector<std::string>& values, const std::string& help);
  /// All that follows `--`, word for word. It is required.
  void trailing_command(std::vector<std::string>& words);
  void optional_trailing_command(std::vector<std::string>& words);
  void needs(const std::string& option, const std::string& other);

  /// Parses the command line into whichever of `commands` it names. Throws what CLI11 throws, and InputError.
  static void parse(CLI::App& app, std::vector<Arguments>& commands, std::vector<std::string> words);

 private:
  CLI::App* command_;
  std::vector<std::string>* trailing_ = nullptr;
  bool needs_trailing_ = false;
};

}  // namespace misstep::cli

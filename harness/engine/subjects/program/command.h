#pragma once

#include <optional>
#include <string>
#include <vector>

namespace misstep::engine::program {

/// A user's command line, taken apart as far as it is understood.
struct Command {
  /// Python and its own options. Empty if the command is anything else, and then it cannot be forked.
  std::vector<std::string> python;
  /// The script, or `-m` and a module, and their arguments. Without `python`, the whole command.
  std::vector<std::string> program;
  std::optional<int> ranks;          ///< Set if the command is torchrun's, which misstep then stands in for.
  bool takes_local_rank = false;     ///< As an argument, which torch.distributed.launch gives.
  bool ignores_environment = false;  ///< Python's -I, -E or -S keeps the probe out.

  [[nodiscard]] std::vector<std::string> whole() const;
};

/// `directory` is where it is to run. Throws InputError at a torchrun command that cannot be run here.
Command parse_command(const std::vector<std::string>& words, const std::string& directory);

}  // namespace misstep::engine::program

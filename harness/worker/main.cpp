#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "harness/support/input_error.h"
#include "harness/worker/exit_codes.h"
#include "harness/worker/server.h"
#include "harness/worker/tape.h"

namespace {

constexpr const char* kUsage = R"(usage: misstep-worker TAPE [--break]

Runs one rank of a recorded run again, alone in this process, as a debugger wants it.
`misstep run --history DIR --tape` records the tapes.

  --break  raise SIGTRAP at the first non-finite value
)";

}  // namespace

int main(int count, char** values) {
  std::vector<std::string> arguments(values + 1, values + count);
  // These are for a user's own program. Here they would change what is measured.
  unsetenv("MISSTEP_WATCH");
  unsetenv("MISSTEP_REPLAY");
  try {
    if (arguments == std::vector<std::string>{"--serve"}) {
      misstep::worker::serve();
      // Unloading LibTorch takes longer than a small scenario, and the engine is waiting.
      _exit(0);
    }
    const bool trap = std::erase(arguments, "--break") > 0;
    if (arguments.size() == 1 && !arguments[0].starts_with('-')) return misstep::worker::play_tape(arguments[0], trap);
    const bool asked = arguments == std::vector<std::string>{"--help"};
    (asked ? std::cout : std::cerr) << kUsage;
    return asked ? 0 : misstep::worker::kExitBadInput;
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    const bool is_bad_input = dynamic_cast<const misstep::InputError*>(&error) != nullptr;
    return is_bad_input ? misstep::worker::kExitBadInput : misstep::worker::kExitInconclusive;
  }
}

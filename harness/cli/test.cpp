#include "harness/cli/commands.h"
#include "harness/support/input_error.h"

namespace misstep::cli {

Action test_command(Arguments& /*arguments*/) {
  return []() -> int { throw InputError({"misstep test"}, "this command is not built yet"); };
}

}  // namespace misstep::cli

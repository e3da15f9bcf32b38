#include "harness/cli/commands.h"
#include "harness/support/input_error.h"

namespace misstep::cli {

Action compare_command(Arguments& /*arguments*/) {
  return []() -> int { throw InputError({"misstep compare"}, "this command is not built yet"); };
}

}  // namespace misstep::cli

#include "harness/checker/properties/accumulation/checks.h"

namespace misstep::checker {

Property accumulation_exact() {
  return {
      "accumulation-exact",
      "policy",
      "An update's gradient is its batches' gradients, over all ranks, weighted, unscaled and clipped as declared.",
      "The ledger recovers each batch's weight, which must be the declared one or, in a script, the one that most "
      "windows of its clean run have. A second run at a quarter of the loss scale must give the same weights. For the "
      "built-in trainer the step is also verified against the change in the first moment, or for plain SGD in the "
      "weights. Exercised by any update with a finite gradient.",
      "divide by what the window really held, and unscale before clipping",
      {check_unscaling, check_window_sizes, check_declared_update, check_inferred_weights},
      "an update whose weights can be measured"};
}

}  // namespace misstep::checker

#include <array>

#include "harness/checker/fixes/fixes.h"

namespace misstep::checker {

std::span<const Fix> accelerate_fixes() {
  constexpr std::string_view kGuard = R"py(
if accelerator.sync_gradients:
    norm = accelerator.clip_grad_norm_(model.parameters(), float("inf"))  # Or your limit.
    bad_windows = 0 if norm.isfinite() else bad_windows + 1
    if bad_windows > 16:
        raise FloatingPointError("the gradient stays non-finite")
    if not bad_windows or accelerator.scaler is not None:
        optimizer.step()
    if not bad_windows:
        scheduler.step()
    optimizer.zero_grad()
)py";
  constexpr std::string_view kTail = R"py(
n = accelerator.gradient_accumulation_steps
loss = loss * n / min(n, len(loader) - index // n * n)
)py";
  constexpr std::string_view kWeigh = R"py(
units += float(count)  # Of the labels that the loss is a mean over.
accelerator.backward(loss * count * accelerator.gradient_accumulation_steps)
if accelerator.sync_gradients:
    mean_units = accelerator.reduce(torch.tensor(units, device=accelerator.device), "mean")
    units = 0.0
    for p in model.parameters():
        if p.grad is not None:
            p.grad /= mean_units
)py";
  static constexpr std::array kFixes{
      Fix{"state-finite", "weights",
          "set `bad_windows = 0` before the loop, and put this after `accelerator.backward(loss)`, in the place of the "
          "clip and the steps",
          kGuard},
      Fix{"patience-exact", "never-stops",
          "set `bad_windows = 0` before the loop, and put this after `accelerator.backward(loss)`, in the place of the "
          "clip and the steps",
          kGuard},
      Fix{"schedule-follows-updates", "advances-on-skip",
          "Accelerate holds a scheduler only where its GradScaler keeps an optimizer that is not fused from stepping. "
          "So set `bad_windows = 0` before the loop, and put this after `accelerator.backward(loss)`, in the place of "
          "the clip and the steps",
          kGuard},
      Fix{"schedule-follows-updates", "every-batch",
          "pass the scheduler through `accelerator.prepare`, which makes it step only with the optimizer"},
      Fix{"ranks-agree", "parted",
          "do not `continue` after a bad loss. Set `bad_windows = 0` before the loop, and put this after "
          "`accelerator.backward(loss)`, in the place of the clip and the steps",
          kGuard, Fix::When::after_nan},
      Fix{"no-deadlock", "deadlock",
          "do not `continue` after a bad loss. Set `bad_windows = 0` before the loop, and put this after "
          "`accelerator.backward(loss)`, in the place of the clip and the steps",
          kGuard, Fix::When::after_nan},
      Fix{"accumulation-exact", "carried-window",
          "do not `continue` after a bad loss. Set `bad_windows = 0` before the loop, and put this after "
          "`accelerator.backward(loss)`, in the place of the clip and the steps",
          kGuard, Fix::When::after_nan},
      Fix{"accumulation-exact", "light-tail",
          "Accelerate divides a short window by `gradient_accumulation_steps` too. Make up for it before "
          "`accelerator.backward(loss)`, with the `index` of the batch in its epoch",
          kTail},
      Fix{"accumulation-exact", "mean-of-means",
          "set `units = 0.0` before the loop, and put this in the place of `accelerator.backward(loss)`", kWeigh},
      Fix{"accumulation-exact", "clip-before-unscale",
          "clip with `accelerator.clip_grad_norm_`, which unscales first, under `if accelerator.sync_gradients`"},
      Fix{"ranks-distinct", "noise",
          "call `accelerate.utils.set_seed(seed, device_specific=True)` once the model is prepared"},
      Fix{"rerun-identical", "unseeded",
          "call `accelerate.utils.set_seed(seed)` before the model and the data are made"},
  };
  return kFixes;
}

}  // namespace misstep::checker

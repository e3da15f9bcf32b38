#include <array>

#include "harness/checker/fixes/fixes.h"

namespace misstep::checker {

std::span<const Fix> transformers_fixes() {
  constexpr std::string_view kGuard = R"py(
class SkipBadWindows(transformers.TrainerCallback):
    bad_windows = 0

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        is_finite = torch.nn.utils.get_total_norm(gradients).isfinite()
        self.bad_windows = 0 if is_finite else self.bad_windows + 1
        if self.bad_windows > 16:
            raise FloatingPointError("the gradient stays non-finite")
        if self.bad_windows and not args.fp16:
            model.zero_grad(set_to_none=True)

    def on_optimizer_step(self, args, state, control, optimizer, lr_scheduler, **kwargs):
        if self.bad_windows and not optimizer.step_was_skipped:
            lr_scheduler.last_epoch -= 1  # The Trainer is about to step this LambdaLR.

trainer.add_callback(SkipBadWindows())
)py";
  constexpr std::string_view kBuffers = R"py(
class KeepBuffers(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        self.kept = [buffer.clone() for buffer in model.buffers()]

    def on_step_end(self, args, state, control, model, **kwargs):
        for buffer, kept in zip(model.buffers(), self.kept):
            buffer.copy_(buffer.where(buffer.isfinite(), kept))

trainer.add_callback(KeepBuffers())
)py";
  constexpr std::string_view kSeed = R"py(
class SeedEachRank(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        torch.manual_seed(args.seed + args.process_index)

trainer.add_callback(SeedEachRank())
)py";
  static constexpr std::array kFixes{
      Fix{"state-finite", "weights",
          "`logging_nan_inf_filter` only hides the NaN from the log. Give the Trainer this callback, which keeps a bad "
          "gradient from the optimizer",
          kGuard},
      Fix{"state-finite", "buffers", "give the Trainer this callback, which puts back what a window has spoiled",
          kBuffers},
      Fix{"patience-exact", "never-stops", "give the Trainer this callback, which counts the bad windows in a row",
          kGuard},
      Fix{"schedule-follows-updates", "advances-on-skip",
          "the Trainer does not see that a fused optimizer has skipped: set `optim=\"adamw_torch\"`, or give it an "
          "optimizer without `fused=True`",
          "", Fix::When::with_scaler},
      Fix{"schedule-follows-updates", "advances-on-skip",
          "give the Trainer this callback, which holds the scheduler after a bad window", kGuard},
      Fix{"accumulation-exact", "mean-of-means",
          "let the model's `forward` take `**kwargs`, and divide its summed loss by `kwargs[\"num_items_in_batch\"]`"},
      Fix{"accumulation-exact", "summed-loss",
          "the Trainer leaves the division to a `forward` that takes `**kwargs`. Divide the summed loss by "
          "`num_items_in_batch`, or set `trainer.model_accepts_loss_kwargs = False`"},
      Fix{"ranks-distinct", "noise", "the Trainer gives all ranks one seed: give it this callback", kSeed},
      Fix{"rerun-identical", "unseeded",
          "the Trainer's `seed` comes too late for the model and the data: call `transformers.set_seed(seed)` before "
          "they are made"},
  };
  return kFixes;
}

}  // namespace misstep::checker

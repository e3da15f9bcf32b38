#include <array>

#include "harness/checker/fixes/fixes.h"

namespace misstep::checker {

std::span<const Fix> speechbrain_fixes() {
  constexpr std::string_view kGuard = R"py(
class SkipBadWindows:
    bad_windows = 0

    def optimizers_step(self):
        gradients = [p.grad for p in self.modules.parameters() if p.grad is not None]
        is_finite = torch.nn.utils.get_total_norm(gradients).isfinite()
        self.bad_windows = 0 if is_finite else self.bad_windows + 1
        if self.bad_windows > 16:
            raise FloatingPointError("the gradient stays non-finite")
        if self.bad_windows and not self.scaler.is_enabled():
            self.zero_grad(set_to_none=True)
        else:
            super().optimizers_step()
)py";
  constexpr std::string_view kBuffers = R"py(
class KeepBuffers:
    def fit_batch(self, batch):
        before = [buffer.clone() for buffer in self.modules.buffers()]
        loss = super().fit_batch(batch)
        for buffer, kept in zip(self.modules.buffers(), before):
            buffer.copy_(buffer.where(buffer.isfinite(), kept))
        return loss
)py";
  constexpr std::string_view kWeigh = R"py(
class WeighByUnits:
    units = 0.0

    def weigh(self, mean_loss, count):
        self.units += float(count) if self.modules.training else 0
        return mean_loss * count if self.modules.training else mean_loss

    def optimizers_step(self):
        units = torch.tensor(self.units / self.grad_accumulation_factor, device=self.device)
        units = speechbrain.utils.distributed.ddp_all_reduce(units, torch.distributed.ReduceOp.SUM)
        self.units = 0.0
        for p in self.modules.parameters():
            if p.grad is not None:
                p.grad *= int(os.environ.get("WORLD_SIZE", 1)) / units
        super().optimizers_step()
)py";
  static constexpr std::array kFixes{
      Fix{"state-finite", "weights",
          "`nonfinite_patience` only counts, and `skip_nonfinite_grads` still steps on the rest. Make this the first "
          "base class of your Brain",
          kGuard},
      Fix{"state-finite", "buffers",
          "make this the first base class of your Brain, to put back what a batch has spoiled", kBuffers},
      Fix{"patience-exact", "never-stops",
          "`nonfinite_patience` counts bad losses, and no bad gradients. Make this the first base class of your Brain",
          kGuard},
      Fix{"schedule-follows-updates", "advances-on-skip",
          "make this the first base class of your Brain, and step the scheduler only `if should_step and not "
          "self.bad_windows`",
          kGuard},
      Fix{"schedule-follows-updates", "every-batch", "in `on_fit_batch_end`, step the scheduler only `if should_step`"},
      Fix{"batch-used-once", "dropped-tail",
          "make an epoch a multiple of `grad_accumulation_factor`: give `fit` a "
          "`speechbrain.dataio.dataloader.LoopedLoader(loader, batches)`, which goes on where it stopped"},
      Fix{"accumulation-exact", "mean-of-means",
          "make this the first base class of your Brain, and return `self.weigh(loss, count)` from "
          "`compute_objectives`, with the count of labels that the loss is a mean over. An epoch must be a multiple of "
          "`grad_accumulation_factor`",
          kWeigh},
      Fix{"rerun-identical", "unseeded",
          "call `speechbrain.utils.seed_everything(seed)` before the model and the data are made"},
  };
  return kFixes;
}

}  // namespace misstep::checker

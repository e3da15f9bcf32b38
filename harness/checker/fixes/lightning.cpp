#include <array>

#include "harness/checker/fixes/fixes.h"

namespace misstep::checker {

std::span<const Fix> lightning_fixes() {
  constexpr std::string_view kGuard = R"py(
bad_windows = 0

def on_before_optimizer_step(self, optimizer):
    gradients = [p.grad for p in self.parameters() if p.grad is not None]
    is_finite = torch.nn.utils.get_total_norm(gradients).isfinite()
    self.bad_windows = 0 if is_finite else self.bad_windows + 1
    if self.bad_windows > 16:
        raise FloatingPointError("the gradient stays non-finite")
    if self.bad_windows and self.trainer.scaler is None:
        self.zero_grad(set_to_none=True)

def lr_scheduler_step(self, scheduler, metric):
    if not self.bad_windows:
        super().lr_scheduler_step(scheduler, metric)
)py";
  constexpr std::string_view kBuffers = R"py(
def on_train_batch_start(self, batch, batch_idx):
    self.kept = [buffer.clone() for buffer in self.buffers()]

def on_train_batch_end(self, outputs, batch, batch_idx):
    for buffer, kept in zip(self.buffers(), self.kept):
        buffer.copy_(buffer.where(buffer.isfinite(), kept))
)py";
  constexpr std::string_view kTail = R"py(
n = self.trainer.accumulate_grad_batches
loss = loss * n / min(n, self.trainer.num_training_batches - batch_idx // n * n)
)py";
  constexpr std::string_view kWeigh = R"py(
units = 0.0

def weigh(self, mean_loss, count):
    self.units += float(count)
    return mean_loss * count * self.trainer.accumulate_grad_batches

def configure_gradient_clipping(self, optimizer, *args, **kwargs):
    units = self.trainer.strategy.reduce(torch.tensor(self.units, device=self.device))
    self.units = 0.0
    for p in self.parameters():
        if p.grad is not None:
            p.grad /= units
    super().configure_gradient_clipping(optimizer, *args, **kwargs)
)py";
  static constexpr std::array kFixes{
      Fix{"state-finite", "weights",
          "add these hooks to the LightningModule, which keep a bad gradient from the optimizer", kGuard},
      Fix{"state-finite", "buffers", "add these hooks to the LightningModule, which put back what a batch has spoiled",
          kBuffers},
      Fix{"patience-exact", "never-stops",
          "return a bad loss like any other, and add these hooks to the LightningModule, which count the bad windows "
          "in a row",
          kGuard},
      Fix{"schedule-follows-updates", "advances-on-skip",
          "add these hooks to the LightningModule, which hold the scheduler after a bad window", kGuard},
      Fix{"schedule-follows-updates", "past-its-end",
          "give the scheduler `self.trainer.estimated_stepping_batches` steps under `\"interval\": \"step\"`, or else "
          "`self.trainer.max_epochs`"},
      Fix{"no-deadlock", "stops-alone",
          "do not return None or raise for one rank's bad loss. These hooks of the LightningModule test the reduced "
          "gradient, which all ranks share",
          kGuard, Fix::When::after_nan},
      Fix{"accumulation-exact", "light-tail",
          "Lightning divides a short window by `accumulate_grad_batches` too. Make up for it before `training_step` "
          "returns",
          kTail},
      Fix{"accumulation-exact", "mean-of-means",
          "add these to the LightningModule, and return `self.weigh(loss, count)` from `training_step`, with the count "
          "of labels that the loss is a mean over",
          kWeigh},
      Fix{"accumulation-exact", "clip-before-unscale",
          "do not clip in a hook: give the Trainer `gradient_clip_val`, and it unscales first"},
      Fix{"ranks-distinct", "noise", "call `torch.manual_seed(seed + self.global_rank)` in the hook `on_train_start`"},
      Fix{"rerun-identical", "unseeded",
          "call `seed_everything(seed, workers=True)` before the model and the data are made"},
  };
  return kFixes;
}

}  // namespace misstep::checker

"""The bugs of harness/scenario/defects.h, each as the methods of loop.py's Loop that it replaces."""

import re
import secrets

import torch
import torch.distributed as dist

DEFECTS = {}


def defect(mixin):
    DEFECTS[re.sub(r"(?<!^)(?=[A-Z])", "-", mixin.__name__).lower()] = mixin
    return mixin


@defect
class MeanOfMeans:
    def loss_weight(self, units, window):
        return 1 / (window.length * self.ranks)

    def correction(self, window):
        return 1


@defect
class MissingDivision(MeanOfMeans):
    def loss_weight(self, units, window):
        return 1 / self.ranks


@defect
class TailWindowUnderweighted:
    def correction(self, window):
        return super().correction(window) * window.length / self.options.accumulation


@defect
class ClipBeforeUnscale:
    def unscale(self):
        super().clip()
        super().unscale()

    def clip(self):
        pass


@defect
class ZeroGradInsideWindow:
    def backward(self, loss):
        self.optimizer.zero_grad()
        super().backward(loss)


@defect
class RetryCountsTwice:
    def undo_failed_pass(self, gradients):
        pass


@defect
class BackwardBeforeTest:
    def drop_loss(self, loss, units, window):
        self.backward(loss * self.loss_weight(units, window))

    def clear_gradients(self, window, applied):
        if window.accepted:
            super().clear_gradients(window, applied)


@defect
class SchedulerEachMicrobatch:
    def run_batch(self, inputs, labels, window):
        super().run_batch(inputs, labels, window)
        if window.begun < window.length:
            self.advance_schedule()


@defect
class SchedulerAdvancesOnSkip:
    def advance(self, applied):
        super().advance(applied)
        if not applied:
            self.advance_schedule()


@defect
class EmaEachMicrobatch:
    def run_batch(self, inputs, labels, window):
        super().run_batch(inputs, labels, window)
        if window.begun < window.length:
            self.advance_ema()


@defect
class ScaleNeverBacksOff:
    def update_scale(self, overflow):
        self.scaler.update(new_scale=self.scaler.get_scale() if overflow else None)


@defect
class ScaleGrowsToInf:
    def update_scale(self, overflow):
        # GradScaler refuses an infinite scale, so the loop has to set it.
        grown = torch.tensor(self.scaler.get_scale()) * self.options.growth
        super().update_scale(overflow)
        if not overflow and self.scaler.state_dict().get("_growth_tracker") == 0:
            self.scaler.update(new_scale=grown.item())


@defect
class PatienceOffByOne:
    def out_of_patience(self):
        return self.bad_windows > self.options.patience + 1


@defect
class PatienceNeverReset:
    def count_clean_window(self):
        pass


@defect
class SkipsForeverAtMinScale:
    def out_of_patience(self):
        return not self.scaler.is_enabled() and super().out_of_patience()


@defect
class SkipsForeverSilentlyBf16:
    def out_of_patience(self):
        return self.scaler.is_enabled() and super().out_of_patience()


@defect
class SkipByZeroingGradients:
    def skip(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.optimizer.step()


@defect
class Bf16HasNoGuard:
    def gradient_is_finite(self):
        return not self.scaler.is_enabled() or super().gradient_is_finite()


@defect
class ClipTurnsInfIntoNan:
    def gradient_is_finite(self):
        return not any(parameter.grad.isnan().any() for parameter in self.parameters)


@defect
class BatchnormPoisoned:
    def restore_buffers(self, copies):
        pass


@defect
class NanCheckpointEvictsGood(Bf16HasNoGuard):
    def is_worth_saving(self):
        return True


@defect
class StaleNanGradsAfterSkip:
    def clear_gradients(self, window, applied):
        if applied:
            super().clear_gradients(window, applied)


@defect
class GraphKeptByContinue:
    def mean_loss(self, inputs, labels, units):
        self.loss = super().mean_loss(inputs, labels, units)
        return self.loss


@defect
class SnnStateNotReset:
    def reset_model(self):
        pass

    def backward(self, loss):
        # What autograd's error message advises, once a batch reaches into the graph of the last.
        self.scaler.scale(loss).backward(retain_graph=True)


@defect
class LossScalesDiverge:
    """The scaler looks for an overflow before the gradients are summed, so only one rank's backs off."""

    def exchange_gradients(self, window):
        if window.accepted:
            super().unscale()
        super().exchange_gradients(window)

    def unscale(self):
        if self.ranks == 1:
            super().unscale()

    def compare_scales(self, scales):
        pass


@defect
class RanksShareData:
    def samples(self, epoch, rank, skipped):
        return super().samples(epoch, 0, skipped)


@defect
class RanksShareNoiseSeed:
    def noise_seed(self):
        return 1


class LeavesTheExchange:
    leaves = False

    def exchange_gradients(self, window):
        if self.leaves:
            window.dropped = 1
        else:
            super().exchange_gradients(window)
        self.leaves = False


@defect
class OneRankSkipsBackward(LeavesTheExchange):
    def drop_loss(self, loss, units, window):
        self.leaves = window.begun == window.length


@defect
class OneRankOom(LeavesTheExchange):
    def undo_failed_pass(self, gradients):
        super().undo_failed_pass(gradients)
        self.leaves = True


@defect
class UnevenInputs(LeavesTheExchange):
    def exchange_gradients(self, window):
        self.leaves = window.begun < window.length
        super().exchange_gradients(window)


@defect
class MismatchedMetricCollectives:
    def vote(self, window):
        if window.troubles:
            dist.all_reduce(torch.tensor([float(window.troubles)]))
        super().vote(window)


@defect
class UnseededShuffle:
    def samples(self, epoch, rank, skipped):
        return super().samples(secrets.randbits(32), rank, skipped)


@defect
class LossDividedByZero:
    def mean_loss(self, inputs, labels, units):
        return self.summed_loss(inputs, labels) / units


@defect
class ScalerNotRestored:
    def restore(self, state):
        super().restore({**state, "scaler": self.scaler.state_dict()})


@defect
class RngNotRestored:
    def restore(self, state):
        at_launch = torch.get_rng_state()
        super().restore(state)
        torch.set_rng_state(at_launch)


@defect
class PatienceNotRestored:
    def restore(self, state):
        super().restore(state)
        self.bad_windows = 0


@defect
class LibtorchOptionsNotRestored:
    def restore(self, state):
        optimizer = {**state["optimizer"], "param_groups": self.optimizer.state_dict()["param_groups"]}
        super().restore({**state, "optimizer": optimizer, "scheduler": self.scheduler.state_dict()})


@defect
class DataPositionNotRestored:
    def samples(self, epoch, rank, skipped):
        return super().samples(epoch, rank, 0)


@defect
class CheckpointOverwrittenInPlace:
    def write(self, state, path):
        torch.save(state, path)

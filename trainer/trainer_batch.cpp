// The steps of one batch, from its samples to its place in the window's gradient.

#include <ATen/Context.h>

#include <mutex>
#include <stdexcept>
#include <utility>

#include "trainer/random.h"
#include "trainer/trainer.h"

namespace misstep {

void Trainer::run_batch(std::int64_t number) {
  const std::int64_t epoch = timetable_.epoch_of(number);
  if (policy_.patience && policy_.patience->reset == PatiencePolicy::Reset::epoch &&
      number % timetable_.batches_per_epoch() == 0) {
    guard_.patience().zero_();
  }
  if (epoch == progress_.exhausted_epoch) return;
  const std::vector<std::int64_t> samples = choose_samples(number);
  const BatchRequest request{epoch, number, samples};
  const std::optional<Batch> batch = data_.fetch(request);
  if (!batch) {
    progress_.exhausted_epoch = epoch;
    return;
  }
  observer_.on_batch(request, *batch);

  ++tally_.batches_begun;
  batch_ = {.loss_factor = loss_factor(*batch)};
  if (run_piece({.data = *batch, .ends_window = number + 1 == window_.end})) {
    ++tally_.batches;
    tally_.units += static_cast<double>(batch->units());
  }
  end_batch(batch_.saw_loss && !batch_.bad_loss);
}

std::vector<std::int64_t> Trainer::choose_samples(std::int64_t batch) {
  return sampler_.deal(options_.seed, timetable_.epoch_of(batch), batch % timetable_.batches_per_epoch(), rank());
}

/// True if all of the piece is in the window's gradient.
bool Trainer::run_piece(const Piece& piece) {
  const Fate fate = attempt(piece);
  if (fate != Fate::out_of_memory) return fate == Fate::accumulated;

  const std::int64_t samples = piece.data.samples();
  if (policy_.oom != Oom::split || model_.mixes_samples || samples == 1 || buckets_.any_sent()) {
    tally_.dropped = tally_.lost_to_memory = 1;
    return false;
  }
  const auto half = [&](std::int64_t first, std::int64_t count) {
    Batch data = piece.data.slice(first, count);
    const std::int64_t units = piece.data.units();
    const double share = units > 0 ? static_cast<double>(data.units()) / static_cast<double>(units) : 0.5;
    return Piece{std::move(data), piece.first_sample + first, piece.share * share,
                 piece.ends_window && first + count == samples};
  };
  return run_piece(half(0, samples / 2)) && run_piece(half(samples / 2, samples - samples / 2));
}

Trainer::Fate Trainer::attempt(const Piece& piece) {
  // Seeding every pass makes a retry repeatable, and keeps a dropped batch from shifting the masks of later ones.
  const std::uint64_t seed = dropout_seed(progress_.batch) + piece.first_sample;
  at::Generator generator = at::globalContext().defaultGenerator(flat_.weights.device());
  {
    const std::lock_guard lock(generator.mutex());
    generator.set_current_seed(seed);
  }
  buffers_before_pass_.save();
  watch_.begin_pass(piece.data, progress_.batch, piece.first_sample, seed, batch_.loss_factor * piece.share);

  Fate fate = Fate::out_of_memory;
  try {
    observer_.on_forward(piece.data, piece.first_sample);
    const at::Tensor loss = observer_.on_loss(forward(piece));
    watch_.note_loss(loss);
    if (accepts(loss, piece)) {
      backward(loss, piece);
      batch_.partly_accumulated = true;
      fate = Fate::accumulated;
    } else {
      drop_loss(loss, piece);
      fate = Fate::dropped;
    }
  } catch (const c10::OutOfMemoryError&) {
    if (policy_.oom == Oom::stop) throw;
    watch_.forget_pass();
    undo_failed_pass();
  }
  reset_model();
  return fate;
}

std::uint64_t Trainer::dropout_seed(std::int64_t batch) {
  return Random(options_.seed, Stream::dropout, batch, rank()).next();
}

at::Tensor Trainer::forward(const Piece& piece) {
  const at::Device device = flat_.weights.device();
  const Autocast autocast(device.type(), policy_.precision);
  const at::Tensor loss = loss_of(piece.data.to(device), forward_pass_);
  if (loss.numel() != 1 || loss.device() != device) {
    throw std::invalid_argument("the loss must be one number on " + device.str());
  }
  return (loss.dim() == 0 ? loss : loss.squeeze()).to(at::kFloat);
}

bool Trainer::counts_losses() const {
  return policy_.patience && policy_.patience->counts == PatiencePolicy::Counts::loss;
}

bool Trainer::accepts(const at::Tensor& loss, const Piece& piece) {
  guard_.note_loss(loss, piece.data.units());
  batch_.saw_loss = true;
  // Only a policy that acts on this very loss has to wait for it.
  if (policy_.bad_loss == BadLoss::backward && !counts_losses()) return true;
  const std::int32_t bad_losses = guard_.read().state.bad_losses;
  if (std::exchange(bad_losses_seen_, bad_losses) == bad_losses) return true;

  if (!std::exchange(batch_.bad_loss, true) && counts_losses()) count_bad_loss();
  return policy_.bad_loss == BadLoss::backward && tally_.out_of_patience == 0;
}

void Trainer::count_bad_loss() {
  const std::int32_t count = guard_.last_read().state.patience + 1;
  guard_.patience().fill_(count);
  if (count > policy_.patience->limit) tally_.out_of_patience = 1;
}

void Trainer::drop_loss(const at::Tensor& /*loss*/, const Piece& /*piece*/) {
  restore_buffers(buffers_before_pass_);
  // The first half of a split batch cannot be taken out of the sum again.
  if (policy_.bad_loss == BadLoss::drop_window || batch_.partly_accumulated) tally_.dropped = 1;
}

double Trainer::loss_factor(const Batch& batch) {
  // A window's true units are known only at its end, so each batch is weighed against a nominal window here and the
  // update makes up the difference.
  return policy_.normalise == Normalise::units ? static_cast<double>(batch.units()) / nominal_units()
                                               : 1 / static_cast<double>(policy_.accumulation);
}

void Trainer::backward(const at::Tensor& loss, const Piece& piece) {
  const bool implicit = policy_.agreement == Agreement::implicit;
  const bool reduces = piece.ends_window && !(implicit && window_.discard);
  const at::Tensor seed = guard_.scale().mul(batch_.loss_factor * piece.share);
  observer_.on_backward_begin();
  buckets_.backward(loss, seed,
                    {.undoable = policy_.oom == Oom::split && !model_.mixes_samples && piece.data.samples() > 1,
                     .overlap = reduces && options_.overlap});
  observer_.on_backward_end();
  if (reduces && implicit) buckets_.send_rest();
}

void Trainer::undo_failed_pass() {
  buckets_.abandon_backward();
  if (policy_.oom == Oom::split) buffers_before_pass_.restore();
}

void Trainer::reset_model() {
  if (model_.reset) model_.reset();
}

void Trainer::end_batch(bool all_losses_finite) {
  if (all_losses_finite && counts_losses() && policy_.patience->reset == PatiencePolicy::Reset::clean) {
    guard_.patience().zero_();
  }
}

}  // namespace misstep

// The probe's part between the windows: epochs, evaluations and saves.

#include <utility>

#include "harness/probe/probe.h"
#include "harness/probe/whole_run/whole_run.h"

namespace misstep::probe {

void Probe::begin_epoch(history::LoaderPass pass) {
  pass.source = source_;
  whole_run_->samples.epoch_begins(std::move(pass));
}

bool Probe::lists_samples() const { return whole_run_->samples.is_listing(); }

void Probe::drew(std::int64_t batch, std::span<const std::int64_t> samples) {
  whole_run_->samples.drew(batch, samples);
}

void Probe::end_epoch() { whole_run_->samples.epoch_ended(); }

void Probe::begin_evaluation() {
  notice_failure();
  files_tidied();
  phase_.reset();
  whole_run_->modes.evaluation_begins();
}

double Probe::validation_loss(double loss, std::int64_t units, std::int64_t first_batch, std::int64_t last_batch) {
  refusals_ = meter_.refusals();
  const std::optional<double> best =
      subject_.best_metric ? std::optional(subject_.best_metric().value_or(loss)) : std::nullopt;
  history::Metric metric{.batch = last_batch,
                         .value = injector_.spoil_metric(first_batch, last_batch, loss, best),
                         .has_loss = true,
                         .source = source_,
                         .units = units};
  whole_run_->modes.evaluation_ended(metric);
  link_.record(metric);
  return metric.value;
}

void Probe::saving() {
  whole_run_->files.writing();
  injector_.kill_in_save();
}

void Probe::checkpoint_saved(const Subject::Tensors& read) {
  const Aside aside(meter_);
  link_.record(history::Checkpoint{.saved = true, .nonfinite = summariser_->of(read()).nonfinite});
}

void Probe::file_saved(const std::filesystem::path& path, std::string site, const Subject::Tensors& read) {
  files_tidied();
  const Aside aside(meter_);
  const history::WeightsSaved weights{batch_, whole_run_->modes.evaluations(), std::move(site)};
  whole_run_->files.written(path,
                            {.nonfinite = summariser_->of(read()).nonfinite, .source = source_, .weights = weights});
}

void Probe::files_tidied() {
  if (const auto save = whole_run_->files.tidied()) link_.record(*save);
}

void Probe::checkpoint_refused() { link_.record(history::Checkpoint{.saved = false}); }

void Probe::evaluate(const std::function<history::Evaluation()>& evaluate) {
  const Aside aside(meter_);
  link_.record(evaluate());
}

std::vector<std::size_t> Probe::starved() const {
  return whole_run_->parameters ? whole_run_->parameters->starved() : std::vector<std::size_t>();
}

void Probe::record_whole_run() {
  files_tidied();
  for (const history::LoaderPass& pass : whole_run_->samples.passes()) link_.record(pass);
  if (!whole_run_->parameters) return;
  for (const history::Parameters& group : whole_run_->parameters->groups()) link_.record(group);
}

}  // namespace misstep::probe

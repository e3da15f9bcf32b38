#include "harness/engine/subjects/program/plan.h"

#include <fstream>
#include <system_error>

#include "harness/scenario/scenario_json.h"
#include "harness/support/json_writer.h"

namespace misstep::engine::program {

void write_plan(const std::filesystem::path& folder, const Scenario& scenario, const Plan& plan) {
  const std::filesystem::path path = folder / "plan.json";
  JsonWriter json;
  json.object([&] {
    json.key("scenario").raw(to_json(scenario));
    json.field("pretend", plan.pretend);
    json.field("compiles", plan.compiles);
    json.field("logs_from", plan.logs_from);
    json.field("learned", plan.learned);
    json.field("scale_factor", plan.scale_factor);
    json.field("trace_batch", plan.trace_batch);
    json.field("batches", plan.budget.batches);
    json.field("updates", plan.budget.updates);
    json.field("least_batches", plan.budget.least_batches);
    json.field("work", plan.budget.work);
    json.field("settled_from", plan.budget.settled_from);
    json.field("awaits_moments", plan.budget.awaits_moments);
    json.field("spoils", plan.spoils);
    json.field("worsens", plan.worsens);
    json.field("digests_rows", plan.digests_rows);
    json.field("batch_factor", plan.batch_factor);
    json.field("prepares_up_to", plan.prepares_up_to);
    if (!plan.shortening) return;
    json.field("shortens_from", plan.shortening->from);
    json.field("shortens_to", plan.shortening->to);
    json.field("shortens_all", plan.shortening->all_loaders);
  });
  if (!(std::ofstream(path) << json.take() << std::flush))
    throw std::system_error(errno, std::generic_category(), path.string());
}

}  // namespace misstep::engine::program

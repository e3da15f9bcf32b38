#include "harness/explore/search.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <span>
#include <utility>

#include "harness/engine/interrupt.h"
#include "harness/engine/subjects/program/subject.h"
#include "harness/explore/scenario_text.h"

namespace misstep::explore {
namespace {

/// Cases are generated on one thread, this many at a time, and then run on all.
constexpr std::size_t kCasesInBlock = 64;
constexpr std::string_view kRerunProperty = "rerun-identical";

/// After a timeout or an error, the next cases would most likely take as long and tell as little.
bool ends_search(const Result& result) {
  return result.status == Status::failed || !result.outcome || result.outcome == Outcome::timeout;
}

std::optional<bool> is_deterministic(const Result& result) {
  // An unseeded script gets only a warning, which leaves the property held.
  if (std::ranges::count(result.findings, kRerunProperty, &Finding::property) > 0) return false;
  const auto property = std::ranges::find(result.properties, kRerunProperty, &PropertyResult::name);
  return property != result.properties.end() && property->verdict == Verdict::held ? std::optional(true) : std::nullopt;
}

class Search {
 public:
  Search(engine::Pool& pool, const Space& space, const SearchOptions& options)
      : pool_(pool), space_(space), options_(options) {}

  Exploration run() {
    try {
      explore();
    } catch (const engine::Interrupted&) {
      found_.interrupted = true;
    }
    return std::move(found_);
  }

 private:
  void explore() {
    options_.on_progress("running it twice without faults");
    Trial clean = run_case(Generator::clean_case());
    found_.deterministic = is_deterministic(clean.result);
    generator_.emplace(space_, measure_program(clean.result));
    if (!ends_search(clean.result)) doubt_if_unfit(clean.result);
    const bool is_over = ends_search(clean.result) || !generator_->layout_of({});
    if (is_over || clean.result.status != Status::passed || is_asked_for(0))
      record(0, Generator::clean_case(), std::move(clean));
    if (is_over) return;

    std::vector<std::size_t> numbers;
    for (std::size_t number = options_.first; number < options_.first + options_.cases; ++number) {
      if (number > 0 && is_asked_for(number)) numbers.push_back(number);
    }
    for (std::size_t done = 0; done < numbers.size(); done += kCasesInBlock) {
      if (!run_block(std::span(numbers).subspan(done, std::min(kCasesInBlock, numbers.size() - done)))) return;
    }
  }

  [[nodiscard]] bool is_asked_for(std::size_t number) const {
    return number >= options_.first && number % options_.shards == options_.shard;
  }

  [[nodiscard]] std::optional<RunLayout> measure_program(const Result& clean) const {
    if (!space_.scenario().program) return std::nullopt;
    // The runner still holds the subject, so this runs nothing.
    const auto subject = engine::program::Subject::of(space_.scenario());
    const checker::CleanRun* loop = clean.outcome ? subject->learn() : nullptr;
    return loop != nullptr ? measured_layout(space_.scenario(), clean, *loop) : RunLayout{};
  }

  /// A search that cannot be repeated, or that has nowhere to put a fault, is no evidence that the loop is sound.
  void doubt_if_unfit(Result& clean) const {
    const auto doubt = [&](const char* why) {
      clean.status = Status::inconclusive;
      clean.problems.emplace_back(why);
    };
    if (!generator_->layout_of({})) doubt("the clean run had no window to put a fault in");
    if (found_.deterministic == false && std::ranges::count(options_.allowed, kRerunProperty) == 0) {
      doubt(
          "the subject is not deterministic, so a case that passed may fail another time: seed it, or pass "
          "--allow rerun-identical");
    }
  }

  /// False once the search is over.
  bool run_block(std::span<const std::size_t> numbers) {
    const std::size_t count = numbers.size();
    std::vector<Case> points;
    points.reserve(count);
    for (const std::size_t number : numbers) points.push_back(generator_->at(number));

    std::vector<std::optional<Trial>> trials(count);
    std::mutex mutex;
    std::size_t last = count;
    pool_.for_each(count, [&](engine::Runner& runner, std::size_t i) {
      std::unique_lock lock(mutex);
      if (i > last) return;
      options_.on_progress(fmt::format("case {} of {}", numbers[i] - options_.first + 1, options_.cases));
      lock.unlock();
      trials[i] = run_trial(runner, *space_.scenario_of(points[i]), options_.allowed);
      lock.lock();
      if (ends_search(trials[i]->result)) last = std::min(last, i);
    });

    // Cases past the last ran only because there were jobs to spare, and must not show.
    for (std::size_t i = 0; i < count && i <= last; ++i) {
      found_.interrupted = found_.interrupted || !trials[i];
      if (trials[i]) record(numbers[i], points[i], std::move(*trials[i]));
    }
    return last == count && !found_.interrupted;
  }

  void record(std::size_t number, const Case& point, Trial trial) {
    if (const auto layout = generator_->layout_of(point)) found_.coverage.add(point, *layout, trial.result);
    trial.scenario.about = fmt::format("Case {}: {}.", number, point.strategy);
    found_.trials.push_back({std::move(trial), number});
    if (found_.trials.back().result.status == Status::failed) shrink_last(point);
  }

  void shrink_last(Case point) {
    NumberedTrial& last = found_.trials.back();
    Trial smallest = last;
    const std::vector<std::string> failures = last.failures();
    point.rerun = std::ranges::count(failures, kRerunProperty) > 0;
    Failure& failure = found_.failure.emplace(
        Failure{.number = last.number, .found = file_of(point, last, failures), .faults_found = point.faults.size()});

    // Kept by their text, so that the smallest has a result even if an interrupt forbids another run.
    std::map<std::string, Trial> failed;
    failure.shrunk = shrink(space_, *generator_, {point, failures}, options_.shrink_budget, [&](const Case& candidate) {
      options_.on_progress(fmt::format("shrinking case {}", last.number));
      Trial trial = run_case(candidate);
      std::vector<std::string> names = trial.failures();
      if (!names.empty()) failed.insert_or_assign(text_of(space_.document_of(candidate)), std::move(trial));
      return names;
    });
    if (const auto kept = failed.find(text_of(space_.document_of(failure.shrunk.point))); kept != failed.end())
      smallest = std::move(kept->second);
    failure.text = file_of(failure.shrunk.point, smallest, failure.shrunk.failures);

    // The file itself is what the user will run, so it is the file that must fail.
    smallest.scenario = space_.read(parse_document(failure.text, "the shrunk scenario", /*has_lines=*/false));
    static_cast<Trial&>(last) = smallest;
    if (engine::interrupted()) throw engine::Interrupted{};
    Trial again = run_trial(pool_.front(), smallest.scenario, /*allowed=*/{});
    const std::vector<std::string> repeated = again.failures();
    failure.repeats = std::ranges::find_first_of(repeated, failure.shrunk.failures) != repeated.end();
    if (*failure.repeats) static_cast<Trial&>(last) = std::move(again);
  }

  [[nodiscard]] std::string file_of(const Case& point, const Trial& trial,
                                    const std::vector<std::string>& failures) const {
    Node document = space_.document_of(point);
    const std::string what = from_name<Outcome>(failures[0]) ? "ends as" : "violates";
    set_json(document, "about",
             json_of(fmt::format("Found by misstep explore: the run {} {}.", what, fmt::join(failures, ", "))));
    // With these it passes once the bug is fixed.
    const Expectation& excused = trial.scenario.expect;
    if (excused.outcome) set_json(document, "expect.outcome", json_of(excused.outcome));
    if (!excused.violated.empty()) set_json(document, "expect.violated", json_of(excused.violated));
    return text_of(std::move(document));
  }

  Trial run_case(const Case& point) { return run_trial(pool_.front(), *space_.scenario_of(point), options_.allowed); }

  engine::Pool& pool_;
  const Space& space_;
  const SearchOptions& options_;
  std::optional<Generator> generator_;
  Exploration found_;
};

}  // namespace

Exploration search(engine::Pool& pool, const Space& space, const SearchOptions& options) {
  return Search(pool, space, options).run();
}

}  // namespace misstep::explore

#include "harness/capsule/own_reports.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <sstream>

#include "harness/capsule/launch.h"
#include "trainer/storage/crc32.h"

namespace misstep::capsule {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kReportsRemembered = 200;

std::string record_of(const std::vector<std::string>& commands) {
  std::error_code ignored;
  return fmt::format("{:?}\n{}\n", fs::current_path(ignored).string(), commands);
}

fs::path path_for(const std::string& record) {
  return state_folder() / "reports" / fmt::format("{:08x}", crc32_of(record));
}

void forget_oldest(const fs::path& folder) {
  std::error_code ignored;
  std::vector<std::pair<fs::file_time_type, fs::path>> records;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored))
    records.emplace_back(entry.last_write_time(ignored), entry.path());
  std::ranges::sort(records, std::greater{});
  for (std::size_t i = kReportsRemembered; i < records.size(); ++i) fs::remove(records[i].second, ignored);
}

}  // namespace

void remember_report(const std::vector<std::string>& commands) {
  const std::string record = record_of(commands);
  const fs::path path = path_for(record);
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!error) fs::permissions(path.parent_path(), fs::perms::owner_all, error);
  if (error) return;
  std::ofstream(path, std::ios::binary) << record;
  forget_oldest(path.parent_path());
}

bool is_own_report(const std::vector<std::string>& commands) {
  const std::string record = record_of(commands);
  const fs::path path = path_for(record);
  return only_ours(path.parent_path()) &&
         (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str() == record;
}

}  // namespace misstep::capsule

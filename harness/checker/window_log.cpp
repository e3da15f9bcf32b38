#include "harness/checker/window_log.h"

#include <unistd.h>

#include <cerrno>
#include <string_view>
#include <system_error>
#include <type_traits>

#include "harness/support/temporary_folder.h"

namespace misstep {
namespace {

constexpr std::size_t kBlockBytes = 1 << 20;

template <typename Value>
  requires std::is_trivially_copyable_v<Value>
void put(std::string& bytes, const Value& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <typename Value>
Value get(std::string_view& bytes) {
  Value value{};
  bytes.copy(reinterpret_cast<char*>(&value), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

void visit_block(std::string_view bytes, const std::function<void(const WindowRow&)>& visit) {
  while (!bytes.empty()) {
    WindowRow window{get<WindowSummary>(bytes)};
    window.batches.resize(get<std::size_t>(bytes));
    for (BatchResult& batch : window.batches) batch = get<BatchResult>(bytes);
    visit(window);
  }
}

void require_io(bool done) {
  if (!done) throw std::system_error(errno, std::generic_category(), "cannot use a temporary file");
}

}  // namespace

std::vector<FaultKind> BatchResult::faults() const {
  std::vector<FaultKind> kinds;
  for (std::size_t kind = 0; kind < kFaultCatalogue.size(); ++kind) {
    if ((fault_bits >> kind & 1) != 0) kinds.push_back(static_cast<FaultKind>(kind));
  }
  return kinds;
}

void WindowLog::add(const WindowRow& window) {
  ++size_;
  applied_ += window.applied ? 1 : 0;
  put<WindowSummary>(recent_, window);
  put(recent_, window.batches.size());
  for (const BatchResult& batch : window.batches) put(recent_, batch);
  if (recent_.size() < kBlockBytes) return;

  if (!file_) {
    const TemporaryFolder folder;
    std::FILE* file = std::fopen((folder.path() / "windows").c_str(), "w+be");
    require_io(file != nullptr);
    file_.reset(file, [](std::FILE* open) { std::fclose(open); });
  }
  require_io(std::fwrite(recent_.data(), recent_.size(), 1, file_.get()) == 1 && std::fflush(file_.get()) == 0);
  block_bytes_.push_back(recent_.size());
  recent_.clear();
}

void WindowLog::for_each(const std::function<void(const WindowRow&)>& visit) const {
  off_t offset = 0;
  for (const std::size_t bytes : block_bytes_) {
    std::string block(bytes, '\0');
    require_io(pread(fileno(file_.get()), block.data(), bytes, offset) == std::ssize(block));
    offset += std::ssize(block);
    visit_block(block, visit);
  }
  visit_block(recent_, visit);
}

}  // namespace misstep

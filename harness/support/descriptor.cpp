#include "harness/support/descriptor.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace misstep {
namespace {

Descriptor open_socket(const std::filesystem::path& path, bool listening) {
  // A socket's address holds about 100 characters, so the folder, which may be longer, is named by a descriptor.
  const Descriptor folder(open(path.parent_path().c_str(), O_PATH | O_CLOEXEC), path.parent_path().string());
  const std::string name = "/proc/self/fd/" + std::to_string(folder.number()) + "/" + path.filename().string();
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(address.sun_path, sizeof address.sun_path - 1);

  Descriptor result(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), path.string());
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  const bool done = listening
                        ? bind(result.number(), generic, sizeof address) == 0 && listen(result.number(), SOMAXCONN) == 0
                        : connect(result.number(), generic, sizeof address) == 0;
  if (!done) throw std::system_error(errno, std::generic_category(), path.string());
  return result;
}

}  // namespace

Descriptor::Descriptor(int number, const std::string& what) : number_(number) {
  if (number < 0) throw std::system_error(errno, std::generic_category(), what);
}

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

bool Descriptor::send(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(number_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return false;
    if (sent > 0) bytes.remove_prefix(sent);
  }
  return true;
}

Descriptor listen_at(const std::filesystem::path& path) { return open_socket(path, true); }

Descriptor connect_to(const std::filesystem::path& path) { return open_socket(path, false); }

bool LineReader::read(const Descriptor& from, const std::function<void(std::string_view)>& on_line) {
  char block[1 << 16];
  const ssize_t size = ::read(from.number(), block, sizeof block);
  if (size <= 0) return size < 0 && errno == EINTR;
  pending_.append(block, size);
  std::size_t start = 0;
  for (std::size_t end = 0; (end = pending_.find('\n', start)) != std::string::npos; start = end + 1) {
    on_line(std::string_view(pending_).substr(start, end - start));
  }
  pending_.erase(0, start);
  return true;
}

}  // namespace misstep
